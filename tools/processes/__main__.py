"""Forks under load, presses Ctrl-C, nests bulk calls and looks for leaks, on servers on loopback.

python -m tools.processes [forks] [interrupts] [exits] [nesting] [opens] [filesystems]
"""

import argparse
import json
import subprocess
import sys
import tempfile

from tools import servers
from tools.gcs_fake import FakeGcs
from tools.processes.interrupts import MOST_MILLISECONDS

# By trial and store: the number of forks, of signals, of user threads, of opens or of filesystems.
COUNTS = {
    "forks": {"gs": 200, "s3": 50, "warm": 50},
    "interrupts": {"gs": 144, "s3": 144, "az": 144, "http": 48},
    "exits": {"gs": 72, "s3": 72, "az": 72},
    "nesting": {"gs": 8, "s3": 2, "warm": 8},
    "opens": {"gs": 10_000},
    "filesystems": {"gs": 10_000},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", help="all by default")
    parser.add_argument("--store", choices=["s3", "gs", "az", "http", "warm"], help="all by default")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.trials) - COUNTS.keys():
        parser.error(f"there is no trial named {unknown.pop()}")
    with FakeGcs() as fake, servers.minio() as minio, servers.azurite() as azurite:
        urls = {"gs": fake.url, "http": fake.url, "s3": minio, "az": azurite, "warm": ""}
        failed = [
            f"{trial} on {store}"
            for trial in arguments.trials or COUNTS
            for store in COUNTS[trial]
            if arguments.store in (None, store) and not _passes(trial, store, urls[store], arguments.seed)
        ]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


def _passes(trial: str, store: str, server: str, seed: int) -> bool:
    with tempfile.TemporaryDirectory(prefix="warmfs-processes-") as folder:
        words = map(str, [trial, store, server, folder, COUNTS[trial][store], seed])
        result = subprocess.run(
            [sys.executable, "-m", "tools.processes.trial", *words], stdout=subprocess.PIPE
        )
    if result.returncode:
        return False
    figures = json.loads(result.stdout)
    print(
        f"{trial} on {store}:", ", ".join(f"{name} {value:,}" for name, value in figures.items()), flush=True
    )
    return all(value < MOST_MILLISECONDS[trial] for name, value in figures.items() if "most ms" in name)


if __name__ == "__main__":
    main()
