"""Checkpoints and safetensors files on web servers of every ability."""

import json

import numpy as np
import pytest
import safetensors.numpy

from integration.web.conftest import KINDS, Resource
from tests.checkpoint.states import assert_same
from tools.fault_proxy import FaultProxy, Response
from warmfs.checkpoint import CheckpointManager, load_safetensors

TENSORS = {"a": np.arange(30_000), "b": np.ones(3, np.float16)}


def serving(files, kind):
    def answer(request):
        return (
            Resource(files[request.path], **KINDS[kind])(request) if request.path in files else Response(404)
        )

    return FaultProxy(answer)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_an_index_and_its_files_keep_the_query(kind, tmp_path, on_disk):
    files = {f"/m/{name} #1": safetensors.numpy.save({name: array}) for name, array in TENSORS.items()}
    files["/m/index.json"] = json.dumps({"weight_map": {name: f"{name} #1" for name in TENSORS}}).encode()
    with serving(files, kind) as server:
        url = f"{server.url}/m/index.json?token=a/b"
        assert_same(load_safetensors(url, cache_dir=on_disk and tmp_path), TENSORS)
    assert {request.query["token"] for request in server.requests} == {"a/b"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_models_folder_is_found_without_a_listing(kind):
    files = {"/m/a": safetensors.numpy.save(TENSORS), "/m": b"<html>The files of m</html>"}
    files["/m/model.safetensors.index.json"] = json.dumps(
        {"weight_map": dict.fromkeys(TENSORS, "a")}
    ).encode()
    with serving(files, kind) as server:
        for end in ("", "/", "/?token=a/b"):
            share = load_safetensors(f"{server.url}/m{end}", split={"a": 0}, rank=1, world_size=3)
            assert_same(share, TENSORS | {"a": TENSORS["a"][10_000:20_000]})
        with pytest.raises(FileNotFoundError, match=r"nor a folder with model\.safetensors"):
            load_safetensors(f"{server.url}/other")


@pytest.mark.parametrize("kind", KINDS)
def test_a_published_step_is_read_by_name(kind, tmp_path):
    CheckpointManager(tmp_path).save(3, TENSORS)
    files = {f"/{path.relative_to(tmp_path)}": path.read_bytes() for path in tmp_path.glob("*/*")}
    with serving(files, kind) as server:
        run = CheckpointManager(server.url)
        assert_same(run.restore(3, only="b"), {"b": TENSORS["b"]})
        assert_same(CheckpointManager(f"{server.url}/step-00000003/").restore(), TENSORS)
        for call in (run.latest_step, run.restore, run.new_steps().__next__):
            with pytest.raises(OSError, match="no listings"):
                call()
        with pytest.raises(OSError, match="read-only"):
            run.save(4, 0)
