"""The commit, replacing, rewinding, and what is copied instead of uploaded."""

import errno
import math
import os
import pickle
import threading

import numpy as np
import pytest
import upath

from tests.checkpoint.states import assert_same, assert_tidy, flip, folder, shard_with, shards, state_of
from tests.helpers import WAIT, in_threads
from warmfs.checkpoint import CheckpointManager, load_safetensors
from warmfs.checkpoint.arrays import StridedBody
from warmfs.stores import memory
from warmfs.stores.base import IfAbsent, IfVersion, Limits

pytestmark = pytest.mark.usefixtures("small_pieces")


def test_the_manifest_is_the_last_change(manager, requests, root):
    manager.save(0, state_of(0))
    assert requests.names("put", "copy", "delete")[-1] == f"{folder(root, 0)}/manifest.json"
    assert (manager.latest_step(), manager.steps()) == (0, [0])


def test_steps_are_in_numeric_order_and_keep_their_metrics(manager):
    steps = [9, 10, 99_999_999, 100_000_000, 10**18]
    for step in steps:
        manager.save(np.int64(step), step, {"loss": np.float32(0.5), "gone": math.inf, "n": np.ones(1, int)})
    assert (manager.steps(), manager.restore()) == (steps, 10**18)
    assert_same(manager.metrics(9), {"loss": 0.5, "gone": math.inf, "n": 1.0})


@pytest.mark.parametrize("wait", [False, True])
def test_text_is_kept_beside_the_metrics(manager, connect, wait):
    texts = {"git": "abc", "": "naïve\n\udcff"}
    manager.save(1, 1, {"loss": 1}, wait, metadata=(given := dict(texts)))
    given.clear()
    manager.save(2, 2)
    assert (connect().metadata(1), connect().metrics(1), connect().metadata()) == (texts, {"loss": 1}, {})


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("keep_last", [None, 1])
def test_of_racing_savers_one_wins_whole(connect, fs, root, requests, overwrite, keep_last):
    if overwrite:
        connect().save(1, "old")
    together = threading.Barrier(4, timeout=WAIT)
    requests.before = lambda kind, name: (
        kind == "put" and name.endswith("00001/manifest.json") and together.wait()
    )

    def race(rival):
        try:
            connect(keep_last=keep_last).save(1, state_of(rival, frozen=False), overwrite=overwrite)
        except FileExistsError:
            return False
        return True

    won = in_threads(4, race)
    assert sum(won) == 1
    assert_same(connect().restore(), state_of(won.index(True), frozen=False))
    assert_tidy(fs, root, [1])


def test_an_existing_step_is_refused_before_any_upload(manager, requests):
    manager.save(1, state_of(1))
    requests.made.clear()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        manager.save(1, state_of(2))
    assert requests.names("put", "copy", "delete") == []


def test_overwriting_swaps_the_manifest_before_it_deletes(manager, requests, fs, root):
    manager.save(1, state_of(1))
    requests.made.clear()
    manager.save(1, state_of(2), overwrite=True)
    kinds = [kind for kind, _ in requests.made]
    assert requests.made.index(("put", f"{folder(root, 1)}/manifest.json")) < kinds.index("delete")
    assert_same(manager.restore(), state_of(2))
    assert_tidy(fs, root, [1])


def test_a_damaged_step_can_be_replaced(manager, fs, root):
    manager.save(1, state_of(1))
    fs.pipe(f"{folder(root, 1)}/manifest.json", b"{")
    manager.save(1, state_of(2), overwrite=True)
    assert_same(manager.restore(), state_of(2))


def test_a_manifest_that_landed_unheard_is_a_success(manager, requests):
    def refuse_afterwards(kind, name):
        if kind == "put" and name.endswith("manifest.json"):
            raise FileExistsError

    requests.after = refuse_afterwards
    manager.save(1, state_of(1))
    assert_same(manager.restore(), state_of(1))


@pytest.mark.parametrize("ignored", [IfAbsent, IfVersion, "refused"])
def test_a_store_without_conditions_needs_a_single_writer(connect, monkeypatch, fs, root, ignored):
    check = memory.check_condition

    def careless(condition, current, url):
        if condition and ignored == "refused":
            raise OSError(errno.ENOTSUP, "Not implemented")
        check(None if type(condition) is ignored else condition, current, url)

    monkeypatch.setattr(memory, "check_condition", careless)
    with pytest.raises(OSError, match="single_writer=True"):
        connect().save(1, state_of(1))
    assert fs.find(root) == []
    manager = connect(single_writer=True, keep_last=1)
    for step in (1, 2, 2):
        manager.save(step, state_of(step), overwrite=True)
    with pytest.raises(FileExistsError):
        manager.save(2, 0)
    assert_tidy(fs, root, [2])


def test_saving_below_the_latest_step_raises(manager):
    manager.save(3, 3)
    manager.save(5, 5)
    for step, options in [(4, {}), (3, {"overwrite": True})]:
        with pytest.raises(ValueError, match=r"below the latest step.*5.*rewind=True"):
            manager.save(step, 0, **options)
    assert [manager.restore(step) for step in manager.steps()] == [3, 5]


@pytest.mark.parametrize("target", [15, 20])
def test_a_rewind_makes_its_step_the_latest(connect, fs, root, target):
    manager = connect(keep_last=3, keep_every=10)
    for step in (10, 20, 30, 40):
        manager.save(step, state_of(step))
    manager.save(target, state_of(1), rewind=True)
    assert_same(connect().restore(), state_of(1))
    manager.save(21, state_of(21))
    assert_tidy(fs, root, [10, target, 21])


def test_without_retention_a_rewind_deletes_nothing(manager, fs, root):
    for step in (1, 3):
        manager.save(step, state_of(step))
    manager.save(2, state_of(2), rewind=True)
    assert manager.steps() == [1, 2]
    (aside,) = fs.glob(f"{folder(root, 3)}/rewound-*.json")
    fs.mv(aside, f"{folder(root, 3)}/manifest.json")
    assert_same(manager.restore(), state_of(3))


def test_an_array_that_changes_during_a_blocking_save_is_not_committed(manager, requests, fs, root):
    state = {"weights": np.zeros(10)}
    requests.after = lambda kind, name: name.endswith(".safetensors") and state["weights"].fill(1)
    with pytest.raises(RuntimeError, match="'weights' changed while"):
        manager.save(1, state)
    assert fs.find(root) == []


def test_a_gathered_array_is_checked_while_it_is_uploaded(connect, small_pieces, monkeypatch, fs, root):
    """So it is read twice and not three times, wherever the parts begin and end."""
    monkeypatch.setattr(memory.MemoryStore, "limits", Limits(min_part_size=500, first_part_size=801))
    state, sizes, read = {"weights": np.arange(4000.0)[::2]}, [], StridedBody.read

    def watched(body, offset, target):
        read(body, offset, target)
        sizes.append(len(target))
        if sum(sizes) == 3 * 16_000:  # The second save has just hashed it.
            state["weights"][-1] += 1

    monkeypatch.setattr(StridedBody, "read", watched)
    (manager := connect(incremental=False)).save(1, state)
    assert sum(sizes) == 2 * 16_000
    assert_same(manager.restore(), state)
    with pytest.raises(RuntimeError, match="'weights' changed while"):
        manager.save(2, state)
    assert_tidy(fs, root, [1])


def test_parts_are_sent_from_the_arrays_own_memory(connect, monkeypatch):
    monkeypatch.setattr(memory.MemoryStore, "limits", Limits(min_part_size=500, first_part_size=800))
    parts, put_part = {}, memory._Upload.put_part

    def recording(upload, number, offset, *pieces):
        parts[number] = [np.frombuffer(piece, np.uint8) for piece in pieces]
        put_part(upload, number, offset, *pieces)

    monkeypatch.setattr(memory._Upload, "put_part", recording)
    with connect() as manager:
        manager.save(
            1, state := [np.full(size, size % 256, np.uint8) for size in (900, 30, 700, 2900, 1, 499, 1290)]
        )
    assert_same(manager.restore(), state)
    assert {sum(map(len, parts[number])) for number in range(1, len(parts))} == {800}
    sent = [piece for pieces in parts.values() for piece in pieces]
    own = [piece for piece in sent if any(np.shares_memory(piece, array) for array in state)]
    assert sum(map(len, own)) == sum(map(len, state))


def mostly_frozen(step):
    """One part in a hundred changes, in small tensors between the others."""
    generator, state = np.random.default_rng(0), {}
    for layer in range(20):
        state[f"{layer}.weight"] = generator.random(9900)
        state[f"{layer}.adapter"] = np.full(100, step + layer, float)
    return state


def test_from_the_third_save_only_what_changed_is_uploaded(connect, fs, monkeypatch):
    monkeypatch.undo()
    size, shares = sum(array.nbytes for array in mostly_frozen(0).values()), []
    for step in range(5):
        before = fs.stats().bytes_uploaded
        with connect(keep_last=1) as restarted:
            restarted.save(step, mostly_frozen(step), wait=step % 2)
        shares.append((fs.stats().bytes_uploaded - before) / size)
        assert_same(connect().restore(), mostly_frozen(step))
    assert shares[0] > 1
    assert max(shares[2:]) < 0.02


@pytest.mark.parametrize(
    "change", [lambda a: a.view(np.int64), lambda a: a.reshape(2, -1), lambda a: a[::-1]]
)
def test_the_same_bytes_in_another_type_shape_or_order_are_a_change(manager, requests, change):
    manager.save(1, [array := np.arange(1000.0)])
    manager.save(2, [change(array)])
    assert_same(manager.restore(), [change(array)])
    assert requests.names("copy") == []


@pytest.mark.parametrize("mishap", ["damaged", "missing", "replaced at the copy", "refused"])
def test_a_copy_that_cannot_be_trusted_becomes_an_upload(manager, requests, fs, root, mishap):
    manager.save(1, state_of(1))
    source = shard_with(fs, root, 1, "base.0")

    def spoil(kind, name):
        if kind == "copy":
            if mishap == "refused":
                raise PermissionError
            fs.pipe(source, bytes(fs.size(source)))

    {"damaged": lambda: flip(fs, source, -1), "missing": lambda: fs.rm(source)}.get(mishap, list)()
    requests.before = spoil if mishap in ("refused", "replaced at the copy") else None
    manager.save(2, state_of(1))
    assert requests.names("copy")
    assert len(shards(fs, root, 2)) == 3
    assert_same(manager.restore(), state_of(1))


def rot(name, offset):
    """The store notices nothing, and the version stays."""
    data = bytearray(memory._objects[name].data)
    data[offset] ^= 1
    memory._objects[name] = memory._objects[name]._replace(data=bytes(data))


@pytest.mark.parametrize("offset", [20, 5000, -1])
@pytest.mark.parametrize("where", ["source", "copy"])
def test_silent_rot_is_not_carried_into_the_next_step(
    connect, requests, fs, root, tmp_path, caplog, where, offset
):
    manager = connect(cache_dir=tmp_path)
    manager.save(1, state_of(1))
    manager.restore()  # Sound bytes on disk must not vouch for the store's.
    source = shard_with(fs, root, 1, "base.0")
    if where == "source":
        rot(source, offset)
    else:
        requests.after = lambda kind, name: (
            kind == "copy" and name[-17:] == source[-17:] and rot(name, offset)
        )
    manager.save(2, state_of(1))
    manager.verify(2)
    assert [name for name in requests.names("put") if "00002/shard" in name] == [
        shard_with(fs, root, 2, "base.0")
    ]
    assert source in caplog.text


def test_rot_in_a_folder_is_not_carried_on(tmp_path):
    (manager := CheckpointManager(tmp_path)).save(1, [np.ones(9)])
    (shard,) = tmp_path.glob("*/shard-*")
    before = shard.stat()
    shard.write_bytes(shard.read_bytes()[:-1] + b"x")
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    manager.save(2, [np.ones(9)])
    assert_same(manager.restore(), [np.ones(9)])


@pytest.mark.parametrize("incremental", [False, True])
def test_what_cannot_or_should_not_be_read_back_is_uploaded(connect, requests, incremental):
    def refuse(kind, name):
        if kind == "read" and "shard" in name:
            raise PermissionError

    manager, requests.before = connect(incremental=incremental), refuse
    for step in (1, 2):
        manager.save(step, state_of(1))
    assert len([name for name in requests.names("put") if "00002/shard" in name]) >= 3
    assert bool(requests.names("copy")) == incremental


@pytest.mark.parametrize("single_writer", [False, True])
def test_a_local_commit_is_synced_with_its_folders(tmp_path, monkeypatch, single_writer):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    CheckpointManager(tmp_path, single_writer=single_writer).save(1, 1)
    manifest = tmp_path / "step-00000001/manifest.json"
    assert synced[-3:] == [path.stat().st_ino for path in (manifest, manifest.parent, tmp_path)]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        *(({"step": step}, TypeError, "A step is an integer") for step in (1.0, "1", None, True, {})),
        *(({"step": step}, ValueError, "from 0 to") for step in (-1, 10**19)),
        ({"metrics": 0.5}, TypeError, "metrics is a dict"),
        *(({"metrics": {"a": bad}}, TypeError, "'a' is not") for bad in ("1", None, [1], np.ones(2))),
        ({"metrics": {"git": "abc"}}, TypeError, "Pass text as metadata="),
        ({"metadata": "abc"}, TypeError, "metadata is a dict"),
        *(({"metadata": bad}, TypeError, "a str under a str") for bad in ({"a": 1}, {1: "a"}, {"a": b""})),
        ({"metadata": {"a": "a" * 10**6}}, ValueError, "over 1,000,000 characters"),
        ({"overwrite": "maybe"}, ValueError, "overwrite"),
    ],
)
def test_bad_arguments_are_refused_before_any_request(manager, requests, arguments, kind, message):
    with pytest.raises(kind, match=message):
        manager.save(**{"step": 1, "state": 1, "wait": False} | arguments)
    assert requests.made == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"keep_last": bad}, "keep_last") for bad in (0, -1, 1.5, "three", True)),
        ({"keep_best": 1}, "go together"),
        ({"best_metric": "loss"}, "go together"),
        ({"keep_best": 1, "best_metric": "accuracy"}, "needs best_mode"),
        ({"best_mode": "lowest"}, "'min' or 'max'"),
        ({"keeplast": 1}, "Did you mean 'keep_last'"),
        ({"max_to_keep": 1}, "Did you mean 'keep_last'"),
        ({"cache_dirs": "x"}, "Did you mean 'cache_dir'"),
    ],
)
def test_bad_options(connect, options, message):
    with pytest.raises(ValueError, match=message):
        connect(**options)


def test_a_local_path_and_settings_as_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manager = CheckpointManager("a run [1]/", " 2 ", single_writer="no")
    monkeypatch.chdir("/")
    for step in range(4):
        pickle.loads(pickle.dumps(manager)).save(step, state_of(step))
    assert sorted(path.name for path in (tmp_path / "a run [1]").iterdir()) == [
        "step-00000002",
        "step-00000003",
    ]
    assert_same(CheckpointManager(tmp_path / "a run [1]").restore(), state_of(3))


@pytest.mark.parametrize("scheme", ["warm+memory", "memory"])
def test_a_upath_is_the_place_that_it_names(root, fs, tmp_path, monkeypatch, scheme):
    monkeypatch.chdir(tmp_path)
    place = upath.UPath(f"{scheme}:/{root}") / "run"
    CheckpointManager(place, single_writer=True).save(1, {"w": np.ones(2)})
    assert (place / "step-00000001/manifest.json").exists()
    assert CheckpointManager(place).steps() == [1]
    (shard,) = (each for each in (place / "step-00000001").iterdir() if each.suffix == ".safetensors")
    assert_same(load_safetensors(shard), {"w": np.ones(2)})
    assert list(tmp_path.iterdir()) == []
