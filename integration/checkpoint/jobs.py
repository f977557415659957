"""Starting the programs of training.py, each time on a fresh machine, with one run on MinIO."""

import json
import signal
import subprocess
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

import warmfs
from warmfs.checkpoint import CheckpointManager

STATUS = {"SIGKILL": -signal.SIGKILL, "SIGKILL at once": -signal.SIGKILL, "SIGTERM": 143, "group": 143}


class Outcome(NamedTuple):
    folder: Path
    notes: list[dict]  # By rank.
    log: str


def start_launcher(root):
    command = [sys.executable, "-m", "integration.checkpoint.training"]
    return subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


class Jobs:
    def __init__(self, launcher, bucket, proxy, folders):
        self._launcher, self._bucket, self._folders, self.proxy = launcher, bucket, folders, proxy
        self.url = f"warms3://{bucket.name}/{uuid.uuid4().hex}"
        self.fs = warmfs.filesystem("s3", **bucket.options())

    def manager(self, inside=""):
        return CheckpointManager(self.url + inside, **self._bucket.options())

    def names(self, inside=""):
        return [each.rpartition("/")[2] for each in self.fs.ls(self.url + inside, detail=False)]

    def run(self, program, count=1, fate=None, status=None, variables=(), **how):
        folder = self._folders.mktemp("machine")
        variables = {"AWS_ENDPOINT_URL": self.proxy.url, **dict(variables)}
        job = {"count": count, "program": program, "url": how.pop("url", self.url), "fate": fate}
        (folder / "job").write_text(json.dumps(job | {"variables": variables, "how": how}))
        print(folder, file=self._launcher.stdin, flush=True)
        codes = [int(code) for code in self._launcher.stdout.readline().split()]
        log = "\n".join(path.read_text() for path in sorted(folder.glob("*.log")))
        assert codes == [status if status is not None else STATUS[fate[1]] if fate else 0] * count, log
        paths = [folder / f"{rank}.notes" for rank in range(count)]
        lines = [path.read_text().splitlines() if path.exists() else [] for path in paths]
        return Outcome(folder, [dict(map(json.loads, each)) for each in lines], log)

    def assert_resumes(self, program, fate, first, count=1, **how):
        """From `first` on, the resumed run notes all that an unbroken one without warmfs does."""
        unbroken = self.run(program, count, url=None, **how)
        self.run(program, count, fate, **how)
        resumed = self.run(program, count, **how)
        for whole, rest in zip(unbroken.notes, resumed.notes, strict=True):
            expected = {key: each for key, each in whole.items() if isinstance(key, str) or key >= first}
            assert first in expected
            assert rest == expected, (whole, rest)
        return resumed
