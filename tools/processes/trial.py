"""One trial on one store. It cleans nothing up, since a forked child leaves through the same frames.

python -m tools.processes.trial TRIAL STORE PORT FOLDER COUNT SEED
"""

import faulthandler
import signal
import sys
from pathlib import Path

from tools.isolation import isolate
from tools.processes import forking, leaks, nesting
from tools.processes.sites import Site

TRIALS = {
    "forks": forking.run,
    "nesting": nesting.run,
    "opens": leaks.run_opens,
    "filesystems": leaks.run_filesystems,
}


def main() -> None:
    trial, store, port, folder, count, seed = sys.argv[1:]
    isolate()
    faulthandler.register(signal.SIGALRM, chain=True)  # A process that hangs shows its stacks, and ends.
    figures = TRIALS[trial](Site(store, int(port), Path(folder), int(seed)), int(count))
    print(f"{trial} on {store}:", ", ".join(f"{name} {value:,}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
