import uuid

import pytest

import warmfs
from tests.helpers import random_bytes, run_python
from tools.fault_proxy import FaultProxy
from warmfs.data import Snapshot


@pytest.fixture
def stored(moto):
    fs, root = warmfs.filesystem("s3", **moto.options()), f"{moto.name}/{uuid.uuid4().hex}"
    fs.pipe({f"{root}/large": random_bytes(1_200_000), f"{root}/small": b"small"})
    yield fs, root
    fs.rm(root, recursive=True)


def test_a_new_process_asks_nothing_unless_its_credentials_differ(moto, stored, tmp_path):
    script = """
        import sys, warmfs.data
        saved, endpoint, cache_dir = sys.argv[1:]
        for secret in ("first-secret", "other-secret"):
            options = {"endpoint_url": endpoint, "cache_dir": cache_dir, "key": "key", "secret": secret}
            snapshot = warmfs.data.Snapshot.load(saved, **options)
            sizes = len(snapshot.open("large").read()), len(snapshot.read("small"))
            print(*sizes, warmfs.filesystem("s3", **options).stats().requests)
    """
    with FaultProxy(moto.endpoint) as proxy:
        options = {"endpoint_url": proxy.url, "cache_dir": tmp_path, "key": "key", "secret": "first-secret"}
        assert Snapshot.take(f"s3://{stored[1]}", keep_at=tmp_path / "saved", **options).prefetch() == []
        proxy.reset()
        result = run_python(script, tmp_path / "saved", proxy.url, tmp_path)
        assert result.stdout == "1200000 5 0\n1200000 5 2\n", result.stderr
        assert proxy.methods() == ["HEAD", "HEAD"]
    assert b"secret" not in (tmp_path / "saved").read_bytes()


def test_signed_urls_can_be_read_but_not_saved(stored, tmp_path):
    fs, root = stored
    snapshot = Snapshot.take([fs.sign(f"{root}/{name}") for name in ("small", "large")])
    assert snapshot.read(1) == b"small"
    with pytest.raises(ValueError, match="may hold a secret") as refusal:
        snapshot.save(tmp_path / "saved")
    assert "Signature" not in str(refusal.value) + snapshot.url(0) + repr(snapshot)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(OSError, match="HTTP has no listings"):
        Snapshot.take(snapshot.url(0).rpartition("/")[0] + "/")
