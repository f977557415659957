import json

import pytest

from integration.clouds.conftest import only_minio
from tests.helpers import run_python
from tools.fault_proxy import hang_up
from tools.isolation import KEY

pytestmark = only_minio


def test_a_new_process_reads_what_was_prefetched_while_the_store_is_down(
    bucket, direct, proxy, root, tmp_path
):
    direct.pipe({f"{root}/a.csv": b"one", f"{root}/b.csv": b"two"})
    script = """
        import fsspec, json, sys
        fs, pattern = fsspec.url_to_fs(sys.argv[1], **json.loads(sys.argv[2]))
        fs.prefetch(pattern)
        print(list(fs.cat(pattern).values()))
    """
    arguments = f"warm+s3://{root}/*.csv", json.dumps(bucket.options(proxy.url))
    for ttl in ("0", "inf"):
        result = run_python(script, *arguments, WARMFS_CACHE_DIR=str(tmp_path), WARMFS_METADATA_TTL=ttl)
        assert (result.stdout, result.stderr) == ("[b'one', b'two']\n", "")
        assert bool(proxy.requests) == (ttl == "0")
        proxy.reset()
        proxy.spoil(hang_up)


@pytest.mark.parametrize("other", [{"key": KEY, "secret": "wrong"}, {"anon": True}], ids=str)
def test_other_credentials_reach_nothing_that_was_prefetched(connect, direct, root, tmp_path, other):
    direct.pipe(f"{root}/a", b"one")
    connect(cache_dir=tmp_path).prefetch(root)
    fs = connect(cache_dir=tmp_path, metadata_ttl="inf", **other)
    for call in (fs.cat_file, fs.open, fs.info, fs.prefetch, lambda path: fs.local_path(path).__enter__()):
        with pytest.raises(PermissionError):
            call(f"{root}/a")
    with pytest.raises(PermissionError):
        fs.ls(root)
