"""What is compared with whom, and the speeds to reach, as multiples of the peer's."""

from collections.abc import Mapping
from typing import NamedTuple

from tools.bench.runs import Work


class Rival(NamedTuple):
    client: str
    must: float = 0
    goal: float = 0
    most_fetched: float = 0  # As a multiple of the peer's bytes. Each is 0 where there is no target.


class Row(NamedTuple):
    label: str
    work: Work
    rivals: list[Rival]  # The first is the one in the chart.
    server: str = "cloud"  # As `Stages.serving` names them.
    our_settings: Mapping[str, object] = {}

    def without(self, clients: list[str]) -> "Row":
        return self._replace(rivals=[rival for rival in self.rivals if rival.client not in clients])


_S3FS = [Rival("s3fs-tuned"), Rival("s3fs", 4)]
_CAT, _READ, _WRITE = (Work(workload, "object") for workload in ("cat", "read", "write"))

BULK = {
    "cat": Row("`cat_file`, 512 MiB", _CAT, [Rival("obstore", 1, 1.5), *_S3FS]),
    "read": Row("`read(1 MiB)` through 512 MiB", _READ, [Rival("s3torchconnector", 2, 4), *_S3FS]),
    "write": Row("`write(4 MiB)` through 512 MiB", _WRITE, [Rival("obstore", 1, 1.5), *_S3FS]),
    "torch": Row(
        "`torch.load`, 384 MiB", Work("torch_load", "model"), [Rival("s3torchconnector", 2, 4), *_S3FS]
    ),
}
ON_ANY_S3 = BULK | {
    "many": Row("`cat` of 1,000 objects of 64 KiB", Work("cat_many", "pieces"), [Rival("obstore", 0.6, 1)]),
    "parquet": Row(
        "2 of 20 Parquet columns, 16 row groups", Work("parquet_scan", "table"), [Rival("pyarrow", 1, 3, 2)]
    ),
    "read_table": Row(
        "The same columns by `read_table`", Work("parquet_table", "table"), [Rival("pyarrow", 1, 3, 2)]
    ),
    "warm": Row(
        "100,000 warm random 4 KiB reads", Work("warm_reads", "half"), [Rival("simplecache", 1.5, 3)]
    ),
}
PEERS = ON_ANY_S3 | {
    "stalls": Row(
        "`cat_file`, 512 MiB, 5% of requests stalling 2 s", _CAT, [Rival("obstore", 2, 4)], "stalling"
    ),
    "gcs_read": Row("Streamed read on the GCS fake", _READ, [Rival("gcsfs", 1.5, 3)], "gcs"),
    "gcs_write": Row("Streamed write on the GCS fake", _WRITE, [Rival("gcsfs", 1.5, 3)], "gcs"),
}
_OVER_HTTP = {"rivals": [Rival("fsspec", 4)], "our_settings": {"over_http": True}}
OTHERS = {
    # Shows what keeping a copy costs; the larger read passes the cache by.
    "half": Row(
        "`cat_file`, 256 MiB, kept in the cache", Work("cat", "half"), [Rival("obstore"), Rival("s3fs")]
    ),
    "http_cat": Row("`cat_file`, 512 MiB, plain HTTP", _CAT, **_OVER_HTTP),
    "http_read": Row("`read(1 MiB)` through 512 MiB, plain HTTP", _READ, **_OVER_HTTP),
}
_BULK_PEERS = [Rival(client, 1) for client in ("obstore", "s3torchconnector", "s3fs-tuned")]
TLS = {name: row._replace(rivals=_BULK_PEERS, server="tls") for name, row in BULK.items()}
# The order is the same if we still lead wherever we must lead.
MINIO = {
    name: row._replace(rivals=[Rival(row.rivals[0].client, min(row.rivals[0].must, 1))], server="minio")
    for name, row in ON_ANY_S3.items()
}
# The targets are for the simulated link.
OWN_BUCKET = {
    name: row._replace(rivals=[Rival(rival.client) for rival in row.rivals], server="bucket")
    for name, row in ON_ANY_S3.items()
}
