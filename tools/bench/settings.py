"""The settings tried for each peer and the ceiling. The first is used; `--only settings` times them all."""

from tools.bench.clients import AWAITED_AT_ONCE
from tools.bench.data import MIB
from tools.bench.runs import CEILING, Entrant, Work


def _adaptive(block: int, concurrency: int, ahead: int) -> dict:
    options = {"concurrency": concurrency, "max_prefetch_size": ahead * MIB}
    return {"cache_type": "adaptive", "block_size": block * MIB, "cache_options": options}


def _bare(*shapes: tuple[int, int]) -> list[dict]:
    return [{"connections": connections, "part": part * MIB} for connections, part in shapes]


_BARE_BULK = _bare((32, 16), (64, 8), (32, 8), (16, 32))
_BARE_SMALL = [{"connections": count} for count in (256, 384, 512)]
_OBSTORE_SMALL = [{"concurrency": count} for count in (256, 128, 512)]
_OBSTORE_WHOLE = [
    {"part": 16 * MIB, "piece": MIB // 4},
    {"part": 16 * MIB, "piece": MIB},
    {"part": 16 * MIB, "piece": 4 * MIB},
    {"part": 16 * MIB},
    {"part": 8 * MIB},
]
_CONNECTOR_READS = [
    {"part": 5 * MIB},
    {"part": 8 * MIB},
    {"part": 16 * MIB},
    {"part": 8 * MIB, "gigabits": 100},
    {"part": 8 * MIB, "buffer": 256 * MIB},
]
_PYARROW = [{"io_threads": count} for count in (16, 32, 8)]
_S3FS_WHOLE = [{"part": 8 * MIB, "concurrency": 64}, {"part": 16 * MIB, "concurrency": 32}]

TRIED = {
    ("obstore", "cat"): _OBSTORE_WHOLE,
    ("obstore", "get_file"): _OBSTORE_WHOLE,
    ("obstore", "write"): [{"part": 16 * MIB}, {"part": 8 * MIB}, {"part": 5 * MIB}],
    ("obstore", "cat_many"): _OBSTORE_SMALL,
    ("obstore", "await_many"): [{"concurrency": AWAITED_AT_ONCE}],
    ("obstore", "pipe_many"): _OBSTORE_SMALL,
    ("s3torchconnector", "read"): _CONNECTOR_READS,
    ("s3torchconnector", "torch_load"): _CONNECTOR_READS,
    ("pyarrow", "parquet_scan"): _PYARROW,
    ("pyarrow", "parquet_table"): _PYARROW,
    ("pyarrow", "parquet_frame"): _PYARROW,
    ("pyarrow", "parquet_file"): _PYARROW,
    ("s3fs-tuned", "cat"): _S3FS_WHOLE,
    ("s3fs-tuned", "read"): [_adaptive(8, 32, 256), _adaptive(32, 16, 512), {"block_size": 128 * MIB}],
    ("s3fs-tuned", "write"): [{"block_size": 128 * MIB}, {"block_size": 50 * MIB}],
    ("s3fs-tuned", "torch_load"): _S3FS_WHOLE,
    ("gcsfs", "read"): [
        {"concurrency": 32, "cache_type": "readahead", "block_size": 256 * MIB},
        {"concurrency": 32, "cache_type": "readahead", "block_size": 128 * MIB},
        {"concurrency": 64, "cache_type": "all"},
        {"concurrency": 32, "max_prefetch_size": 512 * MIB},
        {},
    ],
    ("gcsfs", "write"): [{"block_size": 64 * MIB}, {"block_size": 256 * MIB}, {}],
    (CEILING, "cat"): _BARE_BULK,
    (CEILING, "get_file"): _BARE_BULK,
    (CEILING, "read"): _bare((32, 8), (64, 4), (32, 4), (64, 2), (32, 16)),
    (CEILING, "write"): _BARE_BULK,
    (CEILING, "torch_load"): _bare((33, 12), (49, 8), (25, 16)),
    (CEILING, "cat_many"): _BARE_SMALL,
    (CEILING, "await_many"): [{"connections": AWAITED_AT_ONCE}],
    (CEILING, "pipe_many"): _BARE_SMALL,
}


def tried(client: str, work: Work) -> list[Entrant]:
    return [Entrant(client, settings) for settings in TRIED.get((client, work.workload), [{}])]
