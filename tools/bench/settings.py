"""The settings tried for each peer, by workload. The first is used; `--only settings` times them all."""

from tools.bench.data import MIB
from tools.bench.runs import Entrant


def _adaptive(block: int, concurrency: int, ahead: int) -> dict:
    options = {"concurrency": concurrency, "max_prefetch_size": ahead * MIB}
    return {"cache_type": "adaptive", "block_size": block * MIB, "cache_options": options}


_OBSTORE_WHOLE = [
    {"part": 16 * MIB, "piece": MIB // 4},
    {"part": 16 * MIB, "piece": MIB},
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
_S3FS_WHOLE = [{"part": 8 * MIB, "concurrency": 64}, {"part": 16 * MIB, "concurrency": 32}]

TRIED = {
    ("obstore", "cat"): _OBSTORE_WHOLE,
    ("obstore", "read"): [{"buffer": 64 * MIB}, {"buffer": 16 * MIB}],
    ("obstore", "write"): [{"part": 16 * MIB}, {"part": 8 * MIB}, {"part": 5 * MIB}],
    ("obstore", "torch_load"): _OBSTORE_WHOLE,
    ("obstore", "cat_many"): [{"concurrency": 128}],
    ("s3torchconnector", "cat"): _CONNECTOR_READS,
    ("s3torchconnector", "read"): _CONNECTOR_READS,
    ("s3torchconnector", "write"): [{"part": 16 * MIB}, {"part": 8 * MIB}],
    ("s3torchconnector", "torch_load"): _CONNECTOR_READS,
    ("pyarrow", "parquet_scan"): [{"io_threads": 32}, {"io_threads": 8}],
    ("pyarrow", "parquet_table"): [{"io_threads": 32}, {"io_threads": 8}],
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
}


def tried(client: str, workload: str) -> list[Entrant]:
    return [Entrant(client, settings) for settings in TRIED.get((client, workload), [{}])]
