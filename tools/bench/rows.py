"""What is compared with whom, and the speeds to reach, as multiples of the peer's."""

from typing import NamedTuple

from tools.bench.data import PIECE_BYTES, PIECES
from tools.bench.runs import Entrant, Work


class Rival(NamedTuple):
    """Each target is 0 where there is none."""

    client: str
    must: float = 0
    most_fetched: float = 0  # As a multiple of the peer's bytes.
    most_cpu: float = 0  # As a multiple of the peer's CPU seconds.
    in_every_round: bool = False  # The worst round is judged, and not the medians.


class Row(NamedTuple):
    label: str
    work: Work
    rivals: list[Rival]  # The first is the one in the chart.
    server: str = "cloud"  # As `Stages.serving` names them.
    ours: Entrant = Entrant("warmfs")
    has_ceiling: bool = False

    def without(self, clients: list[str]) -> "Row":
        rivals = [rival for rival in self.rivals if rival.client not in clients]
        return self._replace(rivals=rivals, has_ceiling=self.has_ceiling and "ceiling" not in clients)


def _with_ceiling(label: str, work: Work, *rivals: Rival, **more: Entrant) -> Row:
    return Row(label, work, list(rivals), has_ceiling=True, **more)


def _while_busy(row: Row) -> Row:
    return row._replace(
        label=f"{row.label}, while a thread computes",
        work=row.work._replace(is_busy=True),
        rivals=[Rival(row.rivals[0].client, 1)],
    )


_S3FS = [Rival("s3fs-tuned"), Rival("s3fs", 4)]
_CAT, _GET, _READ, _WRITE = (Work(workload, "object") for workload in ("cat", "get_file", "read", "write"))
_MANY = f"{len(PIECES):,} objects of {PIECE_BYTES // 1024} KiB"
_PYARROW = [Rival("pyarrow", 1.2, most_fetched=1.1)]

_MOVING = {
    "cat": _with_ceiling("`cat_file`, 512 MiB", _CAT, Rival("obstore", 1.2, most_cpu=0.7), *_S3FS),
    "get": _with_ceiling("`get_file`, 512 MiB", _GET, Rival("obstore", 1.2)),
    "read": _with_ceiling("`read(1 MiB)` through 512 MiB", _READ, Rival("s3torchconnector", 1.5), *_S3FS),
    "write": _with_ceiling("`write(4 MiB)` through 512 MiB", _WRITE, Rival("obstore", 0.9), *_S3FS),
    "many": _with_ceiling(f"`cat` of {_MANY}", Work("cat_many", "pieces"), Rival("obstore", 1.2)),
}
ON_ANY_S3 = _MOVING | {
    "async": _with_ceiling(
        f"`await _cat_file` of {_MANY}, 256 at once",
        Work("await_many", "pieces"),
        Rival("obstore", 1),
        Rival("s3fs-async"),
        ours=Entrant("warmfs-async"),
    ),
    "pipe": _with_ceiling(f"`pipe` of {_MANY}", Work("pipe_many", "pieces"), Rival("obstore", 1.2)),
    "torch": _with_ceiling(
        "`torch.load`, 384 MiB", Work("torch_load", "model"), Rival("s3torchconnector", 2), *_S3FS
    ),
    "parquet": Row("2 of 20 Parquet columns, 16 row groups", Work("parquet_scan", "table"), _PYARROW),
    "read_table": Row("The same columns by `read_table`", Work("parquet_table", "table"), _PYARROW),
    "pandas": Row("The same columns by `pandas.read_parquet`", Work("parquet_frame", "table"), _PYARROW),
    "parquet_named": Row(
        "The columns of a file named `.parquet`", Work("parquet_scan", "table.parquet"), _PYARROW
    ),
    "pandas_named": Row("Those by `pandas.read_parquet`", Work("parquet_frame", "table.parquet"), _PYARROW),
    "parquet_file": Row("The same columns by `ParquetFile`", Work("parquet_file", "table"), _PYARROW),
    "warm": Row("100,000 warm random 4 KiB reads", Work("warm_reads", "half"), [Rival("simplecache", 2)]),
}
_BUSY = {f"busy_{name}": _while_busy(row) for name, row in _MOVING.items()}
PEERS = {
    **ON_ANY_S3,
    **_BUSY,
    "fallback": Row(
        '`read(1 MiB)` through 512 MiB, `transport="requests"`',
        _READ,
        [Rival("s3fs", 3)],
        ours=Entrant("warmfs", {"transport": "requests"}),
    ),
    "stalls": Row(
        "`cat_file`, 512 MiB, 5% of requests stalling 2 s",
        _CAT,
        [Rival("obstore", 3, in_every_round=True)],
        "stalling",
    ),
    "gcs_read": Row("Streamed read on the GCS fake", _READ, [Rival("gcsfs", 1.5)], "gcs"),
    "gcs_write": Row("Streamed write on the GCS fake", _WRITE, [Rival("gcsfs", 1.5)], "gcs"),
}
_ON_THE_WEB = {"ours": Entrant("warmfs", {"over_http": True})}
OTHERS = {
    # Shows what keeping a copy costs; the larger read passes the cache by.
    "half": _with_ceiling(
        "`cat_file`, 256 MiB, kept in the cache", Work("cat", "half"), Rival("obstore"), Rival("s3fs")
    ),
    "http_cat": _with_ceiling("`cat_file`, 512 MiB, web server", _CAT, Rival("fsspec", 4), **_ON_THE_WEB),
    "http_read": _with_ceiling(
        "`read(1 MiB)` through 512 MiB, web server", _READ, Rival("fsspec", 4), **_ON_THE_WEB
    ),
}
# The order is the same if we still lead wherever we must lead.
MINIO = {
    name: row._replace(
        rivals=[Rival(row.rivals[0].client, min(row.rivals[0].must, 1))], server="minio", has_ceiling=False
    )
    for name, row in ON_ANY_S3.items()
}
# The targets are for the simulated link.
OWN_BUCKET = {
    name: row._replace(
        rivals=[Rival(rival.client) for rival in row.rivals], server="bucket", has_ceiling=False
    )
    for name, row in ON_ANY_S3.items()
}
