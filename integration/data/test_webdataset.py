import os
import subprocess
import sys
import uuid

import pytest

from tests.data.shards import shard
from tests.helpers import run_python

pytestmark = pytest.mark.full

SCRIPT = """
import sys, warmfs

warmfs.register()
assert not {"torch", "webdataset"} & set(sys.modules)
import torch, webdataset

root = sys.argv[1]
with webdataset.ShardWriter(f"s3://{root}/%02d.tar.gz", maxcount=3, verbose=0) as writer:
    for number in range(7):
        writer.write({"__key__": str(number), "txt": str(number)})
try:
    with webdataset.TarWriter(f"warms3://{root}/00.tar.gz") as writer:
        raise KeyError
except KeyError:
    pass
for scheme, workers in [("s3", 2), ("warm+s3", 0)]:
    dataset = webdataset.WebDataset(f"{scheme}://{root}/{{00..02}}.tar.gz", shardshuffle=False)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=workers)
    print(*sorted(sample["txt"].decode() for sample in loader), sep="")

webdataset.gopen_schemes.pop("s3")
warmfs.register()
shards = warmfs.data.Snapshot.take(f"s3://{root}/{{00..02}}.tar.gz")
theirs = webdataset.WebDataset(list(map(shards.url, shards)), shardshuffle=False)
print(list(theirs) == list(warmfs.data.TarStream(shards, shuffle=False)))
warmfs.filesystem("s3").rm(root, recursive=True)
"""

SPAWNING = """
import sys, torch, warmfs, webdataset

warmfs.register()
if __name__ == "__main__":
    dataset = webdataset.WebDataset(sys.argv[1], shardshuffle=False)
    loader = torch.utils.data.DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")
    print(*(sample["__key__"] for sample in loader))
"""


def test_spawned_workers_register_as_they_import_the_script(minio, tmp_path):
    minio.put(key := f"{uuid.uuid4().hex}.tar", shard(range(3)))
    (script := tmp_path / "train.py").write_text(SPAWNING)
    settings = os.environ | {"AWS_ENDPOINT_URL": minio.endpoint}
    command = [sys.executable, script, f"s3://{minio.name}/{key}"]
    result = subprocess.run(command, env=settings, capture_output=True, text=True, check=False)
    assert result.stdout == "0 1 2\n", result.stderr


def test_it_reads_and_writes_our_urls_whenever_it_is_imported(minio):
    result = run_python(SCRIPT, f"{minio.name}/{uuid.uuid4().hex}", AWS_ENDPOINT_URL=minio.endpoint)
    assert result.stdout == "0123456\n0123456\nTrue\n", result.stderr
