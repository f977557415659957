"""Checkpoints when each request of a save and its retention pass fails in turn."""

import contextlib
import itertools
import math
import time

import numpy as np
import pytest
import safetensors.numpy
from upath import UPath

from integration.clouds.conftest import key_of, only, only_moto
from tests.checkpoint.states import assert_same, assert_tidy
from tools import fault_proxy as faults
from warmfs.checkpoint import CheckpointManager, load_safetensors


@pytest.fixture
def manage(bucket, root, clock):
    def manage(endpoint=None, **options):
        settings = bucket.options(endpoint) | {"part_size": bucket.part_size, "clock": clock}
        return CheckpointManager(f"{bucket.protocol}://{root}", **settings | options)

    return manage


@only("minio", "gcs", "azurite")
@pytest.mark.parametrize("fault", ["lost reply", "cut off"])
def test_a_failure_at_every_request(bucket, proxy, manage, direct, root, fault):
    def state_of(step):
        """A shard to copy, one to put, and one of two parts."""
        return {"frozen": np.ones(9), "head": np.full(9, step), "body": np.full(size, step, np.uint8)}

    size, observer = bucket.part_size + 1, manage(keep_last=2)
    saver = manage(proxy.url, keep_last=2, max_concurrency=1)
    for step in range(3):
        saver.save(step, state_of(step))
    for position in itertools.count():
        proxy.reset()
        proxy.spoil(lambda request, forward: forward(request), times=position)
        spoiler = faults.lose_reply if fault == "lost reply" else bucket.error(403)
        proxy.spoil(spoiler, times=math.inf if fault == "cut off" else 1)
        step = observer.latest_step() + 1
        try:
            saver.save(step, state_of(step))
            is_acknowledged = True
        except PermissionError:
            is_acknowledged = False
        assert is_acknowledged or fault != "lost reply"
        older, latest = observer.steps()[-2:]
        assert (older, latest) in [(step - 1, step), (step - 2, step - 1)][: 1 if is_acknowledged else 2]
        assert_same(observer.restore(), state_of(latest))
        assert observer.restore(older, only="head")["head"][0] == older
        if len(proxy.requests) <= position:
            break
        if fault == "cut off":  # The job that follows also clears up.
            observer.save(latest + 1, state_of(latest + 1))
    assert position > 12
    assert_tidy(direct, root, [step - 1, step])


@only("moto", "minio")
def test_the_uploads_of_a_dead_saver_are_aborted_and_no_others(bucket, proxy, manage, root):
    proxy.spoil(bucket.error(403), query="uploadId")
    for step in (1, 9):
        with pytest.raises(PermissionError):
            manage(proxy.url).save(step, np.ones(bucket.part_size + 1, np.uint8))
    theirs = f"{key_of(root)}/step-00000001/theirs"
    bucket.client.create_multipart_upload(Bucket=bucket.name, Key=theirs)
    manage(keep_last=1).save(2, 2)
    left = sorted(bucket.pending_uploads(key_of(root)))
    assert [key.split("/")[1] for key in left] == ["step-00000001", "step-00000009"]
    assert left[0] == theirs
    bucket.abort_uploads(key_of(root))


@only("gcs")
def test_the_upload_of_a_saver_gets_an_hour(bucket, proxy, manage, root, clock):
    proxy.spoil(bucket.error(403), query="uploadId")
    with pytest.raises(PermissionError):
        manage(proxy.url).save(1, np.ones(bucket.part_size + 1, np.uint8))
    trainer = manage(keep_every=1)
    trainer.save(2, 2)
    assert len(bucket.pending_uploads(key_of(root))) == 1
    clock.set_now_seconds(time.time() + 3700)
    trainer.save(3, 3)
    assert bucket.pending_uploads(key_of(root)) == []


@only_moto
def test_the_commit_is_one_create_only_write(proxy, manage):
    manage(proxy.url).save(1, [np.ones(3)])
    last = [request for request in proxy.requests if request.method not in ("GET", "HEAD")][-1]
    assert (last.method, last.headers["if-none-match"]) == ("PUT", "*")
    assert last.path.endswith("/step-00000001/manifest.json")


@only_moto
def test_a_server_that_ignores_conditions(proxy, manage):
    headers = {"if-match", "if-none-match"}
    spoiler = faults.without_headers(*headers)
    proxy.spoil(spoiler, method="PUT", when=lambda request: headers & request.headers.keys())
    with pytest.raises(OSError, match="single_writer=True"):
        manage(proxy.url).save(1, [np.ones(3)])
    manage(proxy.url, single_writer=True).save(1, [np.ones(3)])
    assert_same(manage().restore(), [np.ones(3)])


@only("moto", "gcs", "azurite")
def test_a_copy_that_reads_back_damaged_is_uploaded(proxy, manage):
    manager, state = manage(proxy.url), [np.arange(5000)]
    manager.save(1, state)
    manager.save(2, state)
    assert not any(len(request.body) > 40_000 for request in proxy.requests if "00002" in request.path)
    proxy.reset()
    proxy.spoil(
        faults.flip_a_byte_of_the_reply,
        method="GET",
        when=lambda request: "shard-" in request.path,
        times=math.inf,
    )
    manager.save(3, state)
    assert any(len(request.body) > 40_000 for request in proxy.requests)
    manage().verify(3)


@only_moto
def test_a_upath_brings_its_options(bucket, manage, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manage().save(1, 1)
    manager = CheckpointManager(UPath(f"warm+s3://{root}", **bucket.options(None)))
    manager.save(manager.latest_step() + 1, 2)
    assert (manage().steps(), list(tmp_path.iterdir())) == ([1, 2], [])


@only("minio", "gcs", "azurite")
def test_a_step_is_exported_over_another_model(bucket, manage, direct, root):
    run, url = manage(), f"{bucket.protocol}://{root}/model"
    for step, shard_size in enumerate([1, 1, None, None, 1]):
        run.save(
            step,
            state := {"a": np.full(bucket.part_size + 1, step, np.uint8), "b": np.full(3, step, np.uint8)},
        )
        run.export(url, config={"step": step}, max_shard_size=shard_size)
        assert_same(load_safetensors(url, **bucket.options()), state)
        assert len(direct.find(f"{root}/model")) == (4 if shard_size else 2)


@only("minio", "gcs")
@pytest.mark.parametrize(("size", "dtype"), [(50_000, None), (3_000_000, None), (3_000_000, "float32")])
def test_safetensors_are_checked_against_the_stores_checksum(bucket, proxy, direct, clock, root, size, dtype):
    direct.pipe(name := f"{root}/m.safetensors", safetensors.numpy.save({"w": np.ones(size, np.float16)}))
    tensors, options = {"w": np.ones(size, dtype or np.float16)}, bucket.options(proxy.url) | {"dtype": dtype}
    if bucket.protocol.endswith("s3") and size > 50_000:  # That leaves the ETag's MD5, which needs order.
        options["config_kwargs"] = {"response_checksum_validation": "when_required"}
    for times in (1, math.inf):
        proxy.reset()
        proxy.spoil(faults.flip_a_byte_of_the_reply, when=is_for_tensors, times=times)
        with contextlib.nullcontext() if times == 1 else pytest.raises(OSError, match=r"checksum|CRC|MD5"):
            found = load_safetensors(f"{bucket.protocol}://{name}", **options, clock=clock)
            assert_same(found, tensors)


def is_for_tensors(request):
    return not request.headers.get("range", "bytes=0-").startswith("bytes=0-")
