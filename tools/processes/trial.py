"""One trial on one store. It cleans nothing up, since a forked child leaves through the same frames.

python -m tools.processes.trial TRIAL STORE SERVER FOLDER COUNT SEED
"""

import faulthandler
import functools
import json
import signal
import sys
from pathlib import Path

from tools.isolation import isolate
from tools.processes import forking, interrupts, leaks, nesting
from tools.processes.sites import Site

TRIALS = {
    "forks": forking.run,
    "interrupts": interrupts.run,
    "exits": functools.partial(interrupts.run, exits=True),
    "uploads": functools.partial(interrupts.run, kinds=("write", "save"), servers=("stalled",)),
    "nesting": nesting.run,
    "opens": leaks.run_opens,
    "filesystems": leaks.run_filesystems,
}


def main() -> None:
    trial, store, server, folder, count, seed = sys.argv[1:]
    isolate()
    faulthandler.register(signal.SIGALRM, chain=True)  # A process that hangs shows its stacks, and ends.
    figures = TRIALS[trial](Site(store, server, Path(folder), int(seed)), int(count))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
