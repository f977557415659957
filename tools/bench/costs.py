"""What warmfs spends: requests, bytes, retries, hedges and memory. Each section yields its misses."""

import json
import math
import subprocess
import sys
from collections.abc import Iterator

from tools.bench.data import MIB
from tools.bench.forked_workloads import WORKERS, WORKLOADS
from tools.bench.pacing import SHAPES
from tools.bench.rows import PEERS
from tools.bench.runs import Entrant, Run, Runner, Work
from tools.bench.stages import Stages
from tools.bench.tables import row, table
from tools.bench.workloads import COLD_READS
from warmfs.options import Options

_HEDGED_SHARE = 0.05
_FIRST_READ, _FIRST_READ_LABEL = Work("first_read", "object"), "`open().read(1 MiB)` of 512 MiB"
_FIRST_READ_REQUESTS = 4
_BLOCK_BYTES = Options().block_size
# With the most requests and bytes allowed, where there is a promise.
_COLD = {
    "`cat_file` of 4,000 bytes": (Work("cat", "small"), 1, 4000),
    "`open` and `read` of 4,000 bytes": (Work("read", "small"), 1, 4000),
    _FIRST_READ_LABEL: (_FIRST_READ, _FIRST_READ_REQUESTS, None),
    f"{COLD_READS} random reads of 4 KiB": (
        Work("cold_reads", "object"),
        COLD_READS,
        COLD_READS * _BLOCK_BYTES,
    ),
} | {PEERS[name].label: (PEERS[name].work, None, None) for name in ("cat", "read", "many")}
_SLOW = {
    "`cat_file`, 64 MiB": Work("cat", "short"),
    "`read(1 MiB)` through 64 MiB": Work("read", "short"),
    "`write(4 MiB)` through 64 MiB": Work("write", "short"),
    PEERS["many"].label: PEERS["many"].work,
}
# With the most growth allowed: 48 MiB beyond the cache, the parts in flight, or both.
_LONG = {
    "long_read": ("`read(1 MiB)` through 4 GiB", 112 * MIB),
    "long_write": ("`write(4 MiB)` through 4 GiB", 112 * MIB),
    "long_copy": ("`warmfs.copy` of 4 GiB from HTTP to S3", 176 * MIB),
}


def requests(runner: Runner, stages: Stages) -> Iterator[str]:
    table("Cold, with nothing stalling", "Requests", "MiB fetched", "Most retries", "Most hedges")
    with stages.serving("cloud", *(work.data for work, *_ in _COLD.values())) as site:
        for label, (work, most_requests, most_bytes) in _COLD.items():
            (run,) = runner.measure(site, work, [Entrant("warmfs")])
            row(label, *_counts(run))
            yield from _waste(label, run)
            if most_requests and run["requests"] > most_requests:
                yield f"{label} made {run['requests']:.0f} requests, not {most_requests}"
            if most_bytes and run["sent"] > most_bytes:
                yield f"{label} fetched {run['sent']:.0f} bytes, not {most_bytes}"


def round_trips(runner: Runner, stages: Stages) -> Iterator[str]:
    """Requests that follow one another each take the link's latency, beside which all else is short."""
    latency = SHAPES["distant"].first_byte_seconds
    table(f"Cold, at {latency:g} s to the first byte", "Seconds", "Round trips", "Requests")
    with stages.serving("distant", _FIRST_READ.data) as site:
        (run,) = runner.measure(site, _FIRST_READ, [Entrant("warmfs")])
    trips = math.floor(run["seconds"] / latency)
    row(_FIRST_READ_LABEL, f"{run['seconds']:.3f}", str(trips), f"{run['requests']:.0f}")
    if trips > 1:
        yield f"{_FIRST_READ_LABEL} took {trips} round trips, not 1"
    if run["requests"] > _FIRST_READ_REQUESTS:
        yield f"{_FIRST_READ_LABEL} made {run['requests']:.0f} requests from afar, not {_FIRST_READ_REQUESTS}"


def slow_link(runner: Runner, stages: Stages) -> Iterator[str]:
    titles = "Seconds", "Seconds of the link alone", "Requests", "MiB fetched", "Most retries", "Most hedges"
    table("At 100 ms and 10 MB/s in total", *titles)
    with stages.serving("slow", "short", "pieces") as site:
        for label, work in _SLOW.items():
            (run,) = runner.measure(site, work, [Entrant("warmfs")])
            least = run["moved"] / SHAPES["slow"].total_bytes_per_second
            row(label, f"{run['seconds']:.2f}", f"{least:.2f}", *_counts(run))
            yield from _waste(f"{label} on the slow link", run)


def memory(runner: Runner, stages: Stages) -> Iterator[str]:
    table("Work, with `cache_bytes` at 64 MiB", "Seconds", "Most MiB grown")
    with stages.serving("cloud", "object") as site:
        for workload, (label, limit) in _LONG.items():
            (run,) = runner.measure(
                site, Work(workload, "object"), [Entrant("warmfs", {"cache_bytes": "64MiB"})]
            )
            row(label, f"{run['seconds']:.2f}", f"{run['most_growth'] / MIB:.0f}")
            if run["most_growth"] > limit:
                yield f"{label} grew the process by more than {limit // MIB} MiB"


def workers_memory(stages: Stages) -> Iterator[str]:
    table(f"{WORKERS} forked workers at the defaults, 600 MB each", "Seconds", "MiB grown together")
    with stages.serving("cloud", "short") as site:
        for workload, label in WORKLOADS.items():
            command = [sys.executable, "-m", "tools.bench.forked_workloads", workload, site.endpoint]
            seconds, growth = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            row(label, f"{seconds:.2f}", f"{growth / MIB:.0f}")
            if growth > 1024 * MIB:
                yield f"{label} grew {WORKERS} workers by more than 1 GiB"


def _counts(run: Run) -> list[str]:
    counts = run["requests"], run["sent"] / MIB, run["most_own_retries"], run["most_own_hedges"]
    return [f"{count:.0f}" for count in counts]


def _waste(label: str, run: Run) -> Iterator[str]:
    """A time-out shows as a retry, or else fails the run. The share of hedges is rounded up."""
    if run["most_own_retries"]:
        yield f"{label} retried {run['most_own_retries']:.0f} times"
    if run["most_own_hedges"] > math.ceil(_HEDGED_SHARE * run["requests"]):
        yield f"{label} hedged {run['most_own_hedges']:.0f} times in {run['requests']:.0f} requests"
