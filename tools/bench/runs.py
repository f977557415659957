"""Runs in fresh processes that take turns, and their medians."""

import json
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tools.bench.sites import Site

Run = dict[str, float]
# These are far behind, and would take most of the benchmark's time.
MOST_REPEATS = dict.fromkeys(["s3fs", "s3fs-tuned", "fsspec"], 2)


class Work(NamedTuple):
    workload: str  # A method of `Workloads`.
    data: str  # A set of `data.make`.


class Entrant(NamedTuple):
    client: str
    settings: Mapping[str, Any] = {}


class Runner(NamedTuple):
    folder: Path
    repeats: int

    def measure(self, site: Site, work: Work, entrants: Sequence[Entrant]) -> list[Run]:
        """Each field's median, and as `most_FIELD` its worst. Within a round all meet the same stalls."""
        results: list[list[Run]] = [[] for _ in entrants]
        for round_number in range(self.repeats):
            for entrant, runs in zip(entrants, results, strict=True):
                if round_number < MOST_REPEATS.get(entrant.client, self.repeats):
                    runs.append(self._run(site, work, entrant, seed=round_number))
        return [
            {field: statistics.median(run[field] for run in runs) for field in runs[0]}
            | {f"most_{field}": max(run[field] for run in runs) for field in runs[0]}
            for runs in results
        ]

    def _run(self, site: Site, work: Work, entrant: Entrant, seed: int) -> Run:
        job = work._asdict() | entrant._asdict() | {"site": site, "folder": str(self.folder), "seed": seed}
        command = [sys.executable, "-m", "tools.bench.workloads", json.dumps(job)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
