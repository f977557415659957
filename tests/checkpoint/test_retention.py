"""What is kept, and what is cleared."""

import contextlib
import json
import math

import pytest

import warmfs
from tests.checkpoint.states import assert_same, assert_tidy, folder, sealed, shards, state_of
from warmfs.checkpoint import CheckpointManager
from warmfs.checkpoint.manifest import VERSION
from warmfs.checkpoint.run.names import TEMP_TAG
from warmfs.runtime.loop import run

pytestmark = pytest.mark.usefixtures("small_pieces")

LOSSES = {1: 5, 2: 1, 3: math.nan, 4: 9, 5: None, 6: 2, 7: 2, 8: 6, 9: 7}


@pytest.fixture
def crash(connect, requests):
    """A save whose process dies just before it would commit."""

    def crash(step, **options):
        def die(kind, name):
            if dead or (kind == "put" and name.endswith("manifest.json")):
                dead.append(name)
                raise ConnectionError

        dead, requests.before = [], die
        with pytest.raises(ConnectionError):
            connect().save(step, state_of(step, frozen=False), **options)
        requests.before = None

    return crash


@pytest.mark.parametrize("restarting", [False, True])
@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        ({}, list(LOSSES)),
        ({"keep_last": 3}, [7, 8, 9]),
        ({"keep_every": 4}, [4, 8, 9]),
        ({"keep_best": 2, "best_metric": "loss", "best_mode": "min"}, [2, 7, 9]),
        ({"keep_best": 1, "best_metric": "loss", "best_mode": "MAX"}, [4, 9]),
        (
            {"keep_last": 2, "keep_every": 5, "keep_best": 1, "best_metric": "loss", "best_mode": "min"},
            [2, 5, 8, 9],
        ),
    ],
)
def test_policies(connect, fs, root, policy, kept, restarting):
    manager = connect(**policy)
    for step, loss in LOSSES.items():
        manager = connect(**policy) if restarting else manager
        manager.save(step, state_of(step), None if loss is None else {"loss": loss})
    assert manager.steps() == kept
    assert_tidy(fs, root, kept)
    for step in kept:
        assert_same(manager.restore(step), state_of(step))


@pytest.mark.parametrize("metrics", [{"loss": 1}, None, {"los": float("nan")}])
def test_nothing_is_deleted_while_no_step_has_the_metric(connect, caplog, metrics):
    manager = connect(keep_last=1, keep_best=1, best_metric="los", best_mode="min")
    for step in range(3):
        manager.save(step, step, metrics)
    assert manager.steps() == [0, 1, 2]
    assert "No step has the metric 'los'" in caplog.text


def test_the_best_step_is_the_one_that_retention_would_keep(connect):
    manager = connect(keep_every=1, keep_best=1, best_metric="loss", best_mode="max")
    assert manager.best_step() is None
    for step, loss in LOSSES.items():
        manager.save(step, step, None if loss is None else {"loss": loss, "same": 0, "none": math.nan})
    assert (manager.best_step(), manager.best_step("loss"), manager.best_step(mode="MIN")) == (4, 4, 2)
    assert [connect().best_step(name, "min") for name in ("same", "none", "other")] == [9, None, None]
    with pytest.raises(ValueError, match="needs a mode"):
        manager.best_step("same")
    with pytest.raises(ValueError, match="needs a metric"):
        connect().best_step()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_deleting_a_step(manager, fs, root, is_damaged):
    for step in (1, 2):
        manager.save(step, state_of(step), wait=False)
    if is_damaged:
        fs.pipe(f"{folder(root, 1)}/manifest.json", b"{")
    fs.pipe(notes := f"{folder(root, 1)}/notes.txt", b"")
    manager.delete(1)
    fs.rm(notes)
    assert_tidy(fs, root, [2])
    manager.delete(1, missing_ok=True)
    with pytest.raises(FileNotFoundError, match="no checkpoint of step 1"):
        manager.delete(1)


def test_no_step_is_deleted_after_its_successor_has_failed(manager, requests):
    def refuse(kind, name):
        if kind == "put":
            raise PermissionError

    manager.save(1, 1)
    requests.before = refuse
    manager.save(2, 2, wait=False)
    with pytest.raises(PermissionError):
        manager.delete(1)
    assert manager.steps() == [1]


def test_it_follows_the_commit_and_removes_the_manifest_first(connect, requests, root):
    manager = connect(keep_last=1)
    manager.save(1, state_of(1))
    requests.made.clear()
    manager.save(2, state_of(2))
    commit = requests.made.index(("put", f"{folder(root, 2)}/manifest.json"))
    first_delete = next(each for each in requests.made if each[0] == "delete")
    assert requests.made.index(first_delete) > commit
    assert first_delete[1] == f"{folder(root, 1)}/manifest.json"


def test_what_others_wrote_stays(connect, fs, root, clock):
    connect("/other").save(1, state_of(1))
    connect("/step-00000001/inner").save(1, state_of(1))
    names = ["notes.txt", "step-1/a", "step-000000001/manifest.json", "step-00000002.bak/manifest.json"]
    names += [
        "step-00000001/config.json",
        "step-00000001/model.safetensors",
        "step-00000000/shard-1.safetensors",
    ]
    fs.pipe({f"{root}/{name}": b"x" for name in [*names, "step-00000002/manifest.json"]})
    before, manager = set(fs.find(root)), connect(keep_last=1)
    with pytest.raises(ValueError, match="below the latest"):
        manager.save(1, 1)
    fs.mv(f"{root}/step-00000002/manifest.json", f"{root}/aside")
    manager.save(1, state_of(1))
    fs.mv(f"{root}/aside", f"{root}/step-00000002/manifest.json")
    for step in (3, 4):
        clock.sleep(10**6)
        manager.save(step, state_of(step))
    assert {name for name in fs.find(root) if not name.startswith(folder(root, 4))} == before


def test_a_step_that_is_damaged_or_newer_pushes_no_sound_one_out(connect, fs, root, clock):
    for step in range(1, 5):
        connect().save(step, state_of(step))
    fs.rm(shards(fs, root, 2)[0])
    fs.pipe(f"{folder(root, 3)}/manifest.json", b"{")
    newer = f"{folder(root, 4)}/manifest.json"
    fs.pipe(newer, sealed(json.loads(fs.cat(newer)) | {"version": VERSION + 1}))
    before, manager = fs.find(root), connect(keep_last=2)
    clock.sleep(10**6)
    manager.save(5, state_of(5))
    assert set(before) < set(fs.find(root))
    manager.save(6, state_of(6))
    assert manager.steps() == [3, 4, 5, 6]


def test_a_failed_pass_does_not_fail_the_save_and_is_made_up(connect, requests, fs, root, caplog):
    def refuse(kind, name):
        if kind == "delete" and "shard-" in name:
            raise PermissionError

    manager = connect(keep_last=1)
    manager.save(1, state_of(1))
    requests.before = refuse
    manager.save(2, state_of(2))
    assert "step 1 again" in caplog.text
    assert manager.steps() == [2]
    requests.before = None
    manager.save(3, state_of(3))
    assert_tidy(fs, root, [3])


@pytest.mark.parametrize("keep_every", [1, None], ids=["kept for good", "with others' files"])
def test_a_pass_does_not_grow_with_the_run(connect, requests, fs, root, keep_every):
    manager, counts = connect(keep_every=keep_every, keep_last=2), []
    for step in range(20):
        requests.made.clear()
        manager.save(step, step)
        counts.append(len(requests.made))
        fs.pipe(f"{folder(root, step)}/scores.json", b"{}")
    assert counts[19] == counts[9]


def test_without_retention_an_abandoned_attempt_stays(manager, crash, fs, root, clock):
    crash(1)
    before = fs.find(root)
    clock.sleep(10**6)
    manager.save(2, 2)
    assert set(before) < set(fs.find(root))
    assert manager.steps() == [2]


def test_an_attempt_that_can_gain_nothing_is_cleared_at_once(connect, crash, fs, root):
    crash(1)
    crash(2)
    connect(keep_last=1).save(2, state_of(2))
    assert_tidy(fs, root, [2])


@pytest.mark.parametrize("overwrite", [False, True])
def test_one_that_may_be_slow_gets_an_hour(connect, crash, fs, root, clock, overwrite):
    manager = connect(keep_every=1)
    if overwrite:
        manager.save(1, state_of(1))
    crash(1, overwrite=overwrite)
    left = shards(fs, root, 1)
    clock.sleep(3600)
    manager.save(2, state_of(2))
    assert shards(fs, root, 1) == left
    clock.sleep(1)
    manager.save(3, state_of(3))
    assert_tidy(fs, root, [1] * overwrite + [2, 3])
    for step in manager.steps():
        manager.verify(step)


def test_one_at_a_kept_step_is_found_after_others_have_saved(connect, crash, fs, root, clock):
    manager = connect(keep_every=1)
    manager.save(1, 1)
    crash(1, overwrite=True)
    connect().save(2, 2)
    clock.sleep(10**6)
    manager.save(3, 3)
    assert_tidy(fs, root, [1, 2, 3])


def test_one_above_the_saved_step_is_left(connect, crash, fs, root, clock):
    crash(9)
    left = shards(fs, root, 9)
    clock.sleep(10**6)
    connect(keep_last=1).save(1, 1)
    assert shards(fs, root, 9) == left != []


@pytest.mark.parametrize("dies", [False, True], ids=["wakes", "wakes and dies"])
def test_a_saver_that_sleeps_through_the_clearing_commits_nothing(connect, requests, clock, fs, root, dies):
    trainer = connect(keep_every=1)

    def sleep_before_commit(kind, name):
        if kind == "put" and name.endswith("manifest.json"):
            requests.before = None
            clock.sleep(10**9)
            trainer.save(2, state_of(2))
            requests.before = die if dies else None

    def die(kind, name):
        raise ConnectionError

    requests.before = sleep_before_commit
    with pytest.raises(
        ConnectionError if dies else OSError, match=None if dies else "took the save for abandoned"
    ):
        connect().save(1, state_of(1))
    requests.before = None
    assert fs.exists(f"{folder(root, 1)}/manifest.json") == dies
    assert trainer.steps() == list(trainer.new_steps(timeout=0)) == [2]
    with pytest.raises(FileNotFoundError):
        trainer.restore(1)
    trainer.save(3, state_of(3))
    assert_tidy(fs, root, [2, 3])


def test_local_folders_and_unfinished_files_go_too(tmp_path):
    for step in (1, 2):
        (tmp_path / f"step-{step:08}").mkdir()
        (tmp_path / f"step-{step:08}/.warmfs-{TEMP_TAG:0<32}.part").touch()
    with contextlib.closing(CheckpointManager(tmp_path, keep_last=1)) as manager:
        manager.save(2, 2)
    assert [path.name for path in tmp_path.rglob("*")] == ["step-00000002", "manifest.json"]


def test_a_file_that_someone_else_is_writing_into_a_step_survives_its_removal(tmp_path):
    manager = CheckpointManager(tmp_path, keep_last=1)
    manager.save(1, 1)
    with warmfs.open(
        name := tmp_path / "step-00000001/predictions", "wb", part_size=1, max_concurrency=1
    ) as file:
        file.write(b"ab")
        run(file._upload._parts.drain())
        manager.save(2, 2)
    assert name.read_bytes() == b"ab"


def test_a_linked_step_is_read_and_never_changed(tmp_path):
    CheckpointManager(tmp_path / "base").save(5, state_of(5))
    (tmp_path / "tuning").mkdir()
    (tmp_path / "tuning/step-00000005").symlink_to(tmp_path / "base/step-00000005")
    manager = CheckpointManager(tmp_path / "tuning", keep_last=1)
    for step in (4, 5):
        with pytest.raises(OSError, match="Step 5 is a link"):
            manager.save(step, 0, rewind=True)
    with pytest.raises(OSError, match="Step 5 is a link"):
        manager.delete(5)
    manager.save(6, manager.restore())
    assert_same(CheckpointManager(tmp_path / "base").restore(), state_of(5))


def test_a_manifest_that_the_store_withholds_stops_nothing_else(connect, requests):
    def refuse(kind, name):
        if kind == "read" and "00000/manifest" in name:
            raise PermissionError("archived")

    requests.before = refuse
    for step in range(5):
        connect(keep_last=2).save(step, step)
    assert connect().steps() == [0, 3, 4]
