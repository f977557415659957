"""Copies and moves of runs and models that are cut short, or whose source changes meanwhile."""

import contextlib
import json
import os
import shutil

import numpy as np
import pytest

import warmfs
from tests.helpers import KIB
from warmfs.checkpoint import CheckpointManager, load_safetensors, save
from warmfs.client.transfer.plan import Progress
from warmfs.errors import ObjectChangedError
from warmfs.stores.memory import MemoryStore

WAYS = ["copy", "across", "get", "put", "mv", "local mv"]


class Route:
    """A source and a target, and one of the calls that lead from one to the other."""

    def __init__(self, way, root, folder):
        self.way, self.fs = way, warmfs.filesystem("file" if way == "local mv" else "memory")
        self.source = f"{folder}/a" if way in ("put", "local mv") else f"memory:/{root}/a"
        self.target = f"{folder}/b" if way in ("get", "across", "local mv") else f"memory:/{root}/b"

    def take(self):
        call = warmfs.copy if self.way == "across" else getattr(self.fs, self.way.split()[-1])
        call(f"{self.source}/", self.target, recursive=True)


@pytest.fixture(params=WAYS)
def route(request, root, tmp_path, monkeypatch):
    monkeypatch.setattr(save, "SHARD_BYTES", KIB)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Route(request.param, root, tmp_path)


@contextlib.contextmanager
def before_each_file(action):
    take = Progress.take

    def watched(progress, step, work):
        action(step.source.name)
        return take(progress, step, work)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Progress, "take", watched)
        yield


def failing_at(*parts):
    def fail(name):
        if all(part in name for part in parts):
            raise ConnectionError("cut")

    return before_each_file(fail)


def once_at(part, action):
    pending = [action]
    return before_each_file(lambda name: part in name and pending and pending.pop()())


def state(value):
    return {name: np.full(KIB, value, np.uint8) for name in "xy"}


def fill(url, *steps):
    for step in steps:
        CheckpointManager(url).save(step, state(step))


def held(url):
    """The value in each step. It raises if one is not whole."""
    run = CheckpointManager(url)
    return {step: int(run.restore(step)["y"][0]) for step in run.steps()}


def write_model(url, value):
    import safetensors.numpy

    files = {
        f"{name}.safetensors": safetensors.numpy.save({name: array}) for name, array in state(value).items()
    }
    index = {"weight_map": {name: f"{name}.safetensors" for name in "xy"}}
    for name, data in (files | {"model.safetensors.index.json": json.dumps(index).encode()}).items():
        with warmfs.open(f"{url}/{name}", "wb") as file:
            file.write(data)


def test_an_interrupted_transfer_holds_only_whole_steps_and_can_be_finished(route):
    fill(route.source, 1, 2)
    if route.way == "local mv":  # A folder that is there already cannot be renamed into place.
        os.makedirs(f"{route.target}/step-00000002")
    with failing_at("step-00000002", "00001.safetensors"), pytest.raises(ConnectionError):
        route.take()
    assert held(route.target) in ({}, {1: 1})
    assert held(route.source) | held(route.target) == {1: 1, 2: 2}
    route.take()
    assert held(route.target) == {1: 1, 2: 2}
    run = CheckpointManager(route.target, keep_last=1)
    run.save(3, state(2))
    run.save(4, state(2))
    assert held(route.target) == {4: 2}


@pytest.mark.parametrize("route", ["copy"], indirect=True)
def test_each_step_is_committed_as_soon_as_it_is_whole(route):
    fill(route.source, 1, 2)
    route.fs = warmfs.filesystem("memory", max_concurrency=1)
    with failing_at("step-00000002/shard"), pytest.raises(ConnectionError):
        route.take()
    assert held(route.target) == {1: 1}


@pytest.mark.parametrize("route", WAYS[:-1], indirect=True)
def test_a_step_that_is_replaced_after_its_shards_have_gone_is_left_out(route):
    fill(route.source, 1, 2)
    replace = lambda: CheckpointManager(route.source).save(2, state(9), overwrite=True)  # noqa: E731
    with once_at("step-00000002/manifest", replace), pytest.raises(ObjectChangedError, match="copy again"):
        route.take()
    assert held(route.target) == {1: 1}
    assert held(route.source) == {1: 1, 2: 9}


@pytest.mark.parametrize("route", ["copy", "across"], indirect=True)
def test_a_step_that_retention_removes_meanwhile_is_passed_over(route):
    fill(route.source, 1, 2)
    with once_at("step-00000001/shard", lambda: route.fs.rm(f"{route.source}/step-00000001", recursive=True)):
        route.take()
    assert held(route.target) == {2: 2}


@pytest.mark.parametrize("route", ["copy", "across"], indirect=True)
def test_a_manifest_never_follows_a_shard_that_has_vanished(route):
    fill(route.source, 1, 2)
    shard = route.fs.glob(f"{route.source}/step-00000001/shard-*")[0]
    with once_at(shard, lambda: route.fs.rm(shard)), pytest.raises(ObjectChangedError, match="vanished"):
        route.take()
    assert held(route.target) == {2: 2}


@pytest.mark.parametrize("route", WAYS[:4], indirect=True)
def test_copying_again_over_a_replaced_step(route):
    fill(route.source, 1)
    route.take()
    CheckpointManager(route.source).save(1, state(9), overwrite=True)
    with failing_at("00001.safetensors"), pytest.raises(ConnectionError):
        route.take()
    assert held(route.target) == {1: 1}
    route.take()
    assert held(route.target) == {1: 9}
    CheckpointManager(route.target, keep_last=1).save(2, state(2))
    assert not warmfs.api.filesystem_of(route.target, {}).glob(f"{route.target}/step-00000001/*")


@pytest.mark.parametrize("route", WAYS[:4], indirect=True)
def test_a_model_over_another_is_never_a_mix(route):
    write_model(route.source, 2)
    write_model(route.target, 1)
    route.fs, index = warmfs.filesystem("memory", max_concurrency=1), "model.safetensors.index.json"
    with failing_at("y.safetensors"), pytest.raises(ConnectionError):
        route.take()
    with pytest.raises(FileNotFoundError):
        load_safetensors(f"{route.target}/{index}")
    route.take()
    assert [array[0] for array in load_safetensors(f"{route.target}/{index}").values()] == [2, 2]


@pytest.mark.parametrize("route", ["mv"], indirect=True)
def test_a_move_deletes_the_manifests_first(route, monkeypatch):
    fill(route.source, 1, 2)
    delete = MemoryStore.delete

    def cut_short(store, files):
        delete(store, [each for each in files if each.name.endswith("00000.safetensors")] or files)
        if any(each.name.endswith(".safetensors") for each in files):
            raise ConnectionError("cut")

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):  # noqa: PT012
        patch.setattr(MemoryStore, "delete", cut_short)
        route.take()
    assert (held(route.source), held(route.target)) == ({}, {1: 1, 2: 2})


@pytest.mark.parametrize("route", ["local mv"], indirect=True)
def test_a_local_move_copies_no_shard(route, tmp_path):
    fill(route.source, 1)
    shutil.copytree(tmp_path / "a/step-00000001", tmp_path / "a/step-00000001/inner")
    before = sorted(path.stat().st_ino for path in tmp_path.rglob("*.safetensors"))
    route.take()
    assert sorted(path.stat().st_ino for path in (tmp_path / "b").rglob("*.safetensors")) == before
    assert os.listdir(tmp_path) == ["b"]


def test_an_outer_commit_file_waits_for_an_inner_one(root):
    fs, order = warmfs.filesystem("memory"), []
    names = ["manifest.json", "z/manifest.json", "z/z", "z/alone/manifest.json", "zz"]
    fs.pipe({f"{root}/a/{name}": b"1" for name in names})
    with before_each_file(lambda name: order.append(name.removeprefix(f"{root}/a/"))):
        fs.copy(f"{root}/a", f"{root}/b", recursive=True)
    assert [name for name in order if name in names and name != "zz"][-2:] == [
        "z/manifest.json",
        "manifest.json",
    ]
    assert len(fs.find(f"{root}/b")) == len(names)
