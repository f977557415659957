"""Forks under load, nests bulk calls, and looks for leaks, on servers on loopback.

python -m tools.processes [forks] [nesting] [opens] [filesystems]
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile

from tools import servers
from tools.gcs_fake import FakeGcs

# By trial and store: the number of forks, of user threads, of opens or of filesystems.
COUNTS = {
    "forks": {"gs": 200, "s3": 50, "warm": 50},
    "nesting": {"gs": 8, "s3": 2, "warm": 8},
    "opens": {"gs": 10_000},
    "filesystems": {"gs": 10_000},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", help="all by default")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.trials) - COUNTS.keys():
        parser.error(f"there is no trial named {unknown.pop()}")
    failed = []
    with FakeGcs() as fake, servers.minio() as minio, contextlib.ExitStack() as folders:
        ports = {"gs": fake.url.rpartition(":")[2], "s3": minio.rpartition(":")[2], "warm": 0}
        for trial in arguments.trials or COUNTS:
            for store, count in COUNTS[trial].items():
                folder = folders.enter_context(tempfile.TemporaryDirectory(prefix="warmfs-processes-"))
                words = map(str, [trial, store, ports[store], folder, count, arguments.seed])
                if subprocess.run([sys.executable, "-m", "tools.processes.trial", *words]).returncode:
                    failed.append(f"{trial} on {store}")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
