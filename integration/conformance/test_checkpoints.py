import threading

import numpy as np
import pytest

import warmfs
from tests.checkpoint.states import assert_same, assert_tidy, flip, shard_with
from tests.helpers import WAIT, in_threads
from warmfs.checkpoint import CheckpointManager, DamagedCheckpointError, load_safetensors
from warmfs.checkpoint.run import folder
from warmfs.checkpoint.run.folder import Run

pytestmark = pytest.mark.needs("writing")


@pytest.fixture
def connect(site, request):
    """A server whose conditions are not to be relied on gets a single writer."""
    is_lax = request.node.callspec.params["site"].startswith(("gcs_emulator", "wrapped"))
    defaults = {"single_writer": is_lax}
    return lambda **options: CheckpointManager(site.url("run"), **site.settings(**defaults | options))


@pytest.fixture
def state(part):
    frozen = np.random.default_rng(0).integers(256, size=max(part, 2**20) + 7, dtype=np.uint8)
    return lambda step: {"frozen": frozen, "head": np.full((3, 5), step).T, "step": step}


def test_saving_replacing_rewinding_and_retention(connect, state, fs, root):
    manager = connect(keep_last=2)
    assert manager.latest_step() is None
    for step in (1, 2, 4):
        manager.save(step, state(step), wait=False)
    manager.save(4, state(5), overwrite=True)
    with pytest.raises(FileExistsError):
        manager.save(4, 0)
    assert_same(connect().restore(), state(5))
    manager.save(3, state(3), rewind=True)
    assert_tidy(fs, f"{root}/run", [2, 3])
    assert len(fs.ls(f"{root}/run")) == 2
    flip(fs, shard_with(fs, f"{root}/run", 3, "head"), -1)
    with pytest.raises(DamagedCheckpointError, match="tensor 'head'"):
        manager.verify()
    assert_same(manager.restore(fallback=True), state(2))


def test_a_long_run_is_listed_in_part_and_many_folders_at_once(connect, fs, root, monkeypatch):
    for name, small in {"_FEW": 2, "_PAGE": 3, "_RECENT": 1}.items():
        monkeypatch.setattr(folder, name, small)
    manager = connect(keep_last=3, keep_best=1, best_metric="loss", best_mode="min")
    for step in range(7, 13):
        manager.save(step, b"state", {"loss": step})
    assert_tidy(fs, f"{root}/run", kept := [7, 10, 11, 12])
    assert (manager.latest_step(), manager.best_step(), manager.steps()) == (12, 7, kept)
    assert list(manager.new_steps(timeout=0)) == kept


@pytest.mark.needs("server copies")
def test_what_is_frozen_is_copied_by_the_store(connect, state):
    connect().save(1, state(1))
    restarted = connect(keep_last=1, skip_instance_cache=True)
    restarted.save(2, state(2))
    assert restarted._run.client.stats.counts.bytes_uploaded < 10_000
    read_back = restarted._run.client.stats.counts.bytes_fetched - state(2)["frozen"].nbytes
    assert 0 < read_back < 10_000
    assert_same(connect().restore(), state(2))


@pytest.mark.needs("atomic conditions", "server copies")
@pytest.mark.parametrize("overwrite", [False, True])
def test_of_racing_savers_one_wins_whole(connect, fs, root, monkeypatch, overwrite):
    if overwrite:
        connect().save(1, "old")
    put, together = Run.put, threading.Barrier(3, timeout=WAIT)
    monkeypatch.setattr(Run, "put", lambda *arguments: (together.wait(), put(*arguments)))

    def race(rival):
        try:
            connect().save(1, [np.full(9, rival), rival], overwrite=overwrite)
        except FileExistsError:
            return False
        return True

    won = in_threads(3, race)
    assert sum(won) == 1
    assert_same(connect().restore(), [np.full(9, won.index(True)), won.index(True)])
    assert_tidy(fs, f"{root}/run", [1])


def test_a_store_is_refused_exactly_if_its_conditions_do_not_hold(connect, fs, root):
    if connect()._run.single_writer:
        with pytest.raises(OSError, match="single_writer=True"):
            connect(single_writer=False).save(1, np.ones(1))
        assert fs.find(root) == []
    connect().save(1, 1)
    assert connect().steps() == [1]


def test_a_run_and_a_model_travel_whole(connect, site, fs, root, tmp_path):
    """Their files are pinned to the versions in a listing, which every other request must agree with."""
    connect().save(1, weights := {"a": np.arange(3), "b": np.ones(2)})
    connect().export(site.url("run/model"), config={}, max_shard_size=1, **site.settings())
    fs.copy(f"{root}/run", f"{root}/copied", recursive=True)
    fs.mv(f"{root}/copied", f"{root}/moved", recursive=True)
    fs.get(f"{root}/moved", str(tmp_path / "got"), recursive=True)
    fs.put(f"{tmp_path}/got/", f"{root}/moved", recursive=True)
    warmfs.copy(site.url("moved"), tmp_path / "last", recursive=True, source_options=site.settings())
    assert_same(CheckpointManager(tmp_path / "last").restore(), weights)
    assert_same(load_safetensors(site.url("moved/model"), **site.settings()), weights)
