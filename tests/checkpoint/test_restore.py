"""`only`, `into`, damage and the disk cache."""

import copy
import pickle
import tracemalloc
from collections import Counter, defaultdict, namedtuple
from types import MappingProxyType, SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from tests.checkpoint.states import assert_same, flip, folder, shard_with, shards, state_of
from tests.helpers import MIB, in_threads
from warmfs.checkpoint import DamagedCheckpointError, restore
from warmfs.checkpoint.state.tree import children_of
from warmfs.stores.blocking import BytesDownload

W, B, M = np.arange(6.0).reshape(2, 3), np.ones(3, np.float32), np.full(4, 7)
STATE = {"model": {"h.0.weight": W, "h.0.bias": B, "h.1": 1, "h.10": 10}, "adam": {0: [M, 2]}, "a/b": 1, 5: 5}


def test_with_no_checkpoint(connect):
    for manager in connect(), connect("/never/made"):
        assert (manager.latest_step(), manager.steps()) == (None, [])
        for call in (manager.restore, manager.verify, manager.metrics):
            with pytest.raises(FileNotFoundError, match="no checkpoint"):
                call()
    connect().save(2, 0)
    with pytest.raises(FileNotFoundError, match="no checkpoint of step 1"):
        connect().restore(1)


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("model", {"model": STATE["model"]}),
        (("a/b", 5), {"a/b": 1, 5: 5}),
        (["model/h.0.bias"], {"model": {"h.0.bias": B}}),
        (["model.h.0.bias", "model/"], {"model": STATE["model"]}),
        ({"model/h.0"}, {"model": {"h.0.weight": W, "h.0.bias": B}}),
        (["model.h.1"], {"model": {"h.1": 1}}),
        (["adam/0/1"], {"adam": {0: [None, 2]}}),
        ([("adam", 0, 0)], {"adam": {0: [M, None]}}),
        ([], {}),
    ],
)
def test_only(manager, only, expected):
    manager.save(1, STATE)
    assert_same(manager.restore(only=only), expected)


@pytest.mark.parametrize(
    ("only", "kind", "message"),
    [
        ("modle", KeyError, "Step 1 has no key 'modle'.*'model'"),
        (["model/h.0.bais"], KeyError, "'h.0.bias'"),
        ([("adam", "0")], KeyError, "no key"),
        ("", KeyError, "no key"),
        ({"model": {}}, TypeError, "was into= meant"),
        ([1.5], TypeError, "only takes keys"),
    ],
)
def test_a_key_that_is_not_there(manager, only, kind, message):
    manager.save(1, STATE)
    with pytest.raises(kind, match=message):
        manager.restore(only=only)


def test_only_fetches_just_those_bytes(manager, fs):
    manager.save(1, {name: np.full(MIB, ord(name), np.uint8) for name in "abcde"})
    before = fs.stats().bytes_fetched
    assert list(manager.restore(only=["b", "d"])) == ["b", "d"]
    assert 2 * MIB <= fs.stats().bytes_fetched - before < 2.01 * MIB


def test_into_fills_arrays_in_place_and_brings_the_rest_along(manager, small_pieces):
    saved = {
        "w": np.random.default_rng(0).random((40, 30)),
        "b": B,
        "adam": {0: M},
        "step": 9,
        "seen": [1, 2],
    }
    manager.save(1, saved)
    weights, bias, moments = np.zeros((30, 80))[:, ::2].T, np.zeros(3, np.float32), {}
    into = {"w": weights, "b": bias, "adam": moments, "step": 0, "seen": [7, 8, 9]}
    state = manager.restore(into=into)
    assert_same(state, saved)
    assert_same(into, saved)
    assert state["w"] is into["w"] is weights
    assert state["b"] is bias
    assert into["adam"] is moments


def test_into_with_only_leaves_the_rest(manager):
    manager.save(1, {"a": np.ones(2), "b": np.ones(2)})
    into = {"a": np.zeros(2), "b": np.zeros(2), "c": np.zeros(2)}
    assert list(manager.restore(only="a", into=into)) == ["a"]
    assert [array.sum() for array in into.values()] == [2, 0, 0]


@pytest.mark.parametrize("kind", [tuple, list, namedtuple("Pair", "weights count")._make])
def test_into_keeps_what_was_not_selected_at_any_depth(manager, kind):
    def state_with(w, others):
        return {"s": kind([{"w": np.full(1, w), "n": w, "b": np.full(1, others)}, others])}

    manager.save(1, state_with(1, 1))
    first = "0" if kind in (tuple, list) else "weights"
    manager.restore(only=[f"s/{first}/w", f"s/{first}/n"], into=(into := state_with(0, 0)))
    assert_same(into, state_with(1, 0))


@pytest.mark.parametrize("argument", ["into", "like"])
@pytest.mark.parametrize("only", ["model", "model/h.0", "model.h"])
def test_a_selected_key_that_was_not_saved_is_missed(manager, argument, only):
    manager.save(1, {"model": {"h.0.weight": np.ones(2)}})
    own = {"model": {"h.0.weight": np.zeros(2), "h.0.bias": np.zeros(2)}}
    with pytest.raises(KeyError, match=r"Nothing was saved for .*h\.0\.bias"):
        manager.restore(only=only, **{argument: own})
    assert not own["model"]["h.0.weight"].any()
    assert manager.restore(only=only, strict=False, **{argument: own})["model"]["h.0.weight"].all()


def test_lists_and_counters_in_into_keep_nothing_stale(manager):
    manager.save(1, [Counter({2: 1}), [9]])
    manager.restore(into=(into := [Counter({1: 1}), [1, 2]]))
    assert_same(into, [Counter({2: 1}), [9]])


def test_an_into_that_would_stay_unfilled_is_refused(manager):
    manager.save(1, {"model": {"w": np.ones(1)}, "step": 1})
    module = SimpleNamespace(w=np.zeros(1), state_dict=dict)
    for into in (module, {"model": module}, {"net": module}, {"step": module}):
        with pytest.raises(TypeError, match="give its state_dict"):
            manager.restore(into=into)
    for into in ({"w": module.w}, {"net": {"w": module.w}, "step": 0}, {"model": {"module.w": module.w}}):
        with pytest.raises(KeyError, match="whole state's nesting"):
            manager.restore(only="model/w", into=into)
    assert manager.restore(only="step", into={"net": module.w, "step": 0}) == {"step": 1}


def test_into_where_the_ties_differ(manager, small_pieces):
    ones = np.ones(1000)
    manager.save(1, {"a": ones, "b": ones, "c": 2 * ones, "d": 3 * ones})
    shared = np.zeros(1000)
    into = {"a": np.zeros(1000), "b": np.zeros(2000)[::2], "c": shared, "d": shared[:]}
    manager.restore(into=into)
    assert [set(array) for array in into.values()] == [{1}, {1}, {3}, {3}]


@pytest.mark.parametrize(
    ("bad", "kind", "message"),
    [
        ({"b": np.zeros(4, np.float32)}, ValueError, r"into\['b'\] is 'float32' \[4\], but 'float32' \[3\]"),
        ({"b": np.zeros(3)}, ValueError, "'float64'"),
        ({"b": np.broadcast_to(B, 3)}, ValueError, "read-only"),
        ({"c": {"d": np.zeros(1)}}, KeyError, r"Nothing was saved for into\['c'\]"),
        ({"b": np.lib.stride_tricks.as_strided(B.copy(), (3,), (0,))}, ValueError, "repeats its elements"),
        ({"b": SimpleNamespace(state_dict=dict)}, TypeError, r"into\['b'\].*give its state_dict"),
        ({"step": np.zeros(())}, KeyError, r"into\['step'\]"),
        ({"b": [np.zeros(3)]}, KeyError, r"into\['b'\]\[0\]"),
    ],
)
def test_a_bad_into_is_refused_before_it_is_changed(manager, bad, kind, message):
    manager.save(1, {"a": np.ones(2), "step": 1, "b": B})
    into = {"a": np.zeros(2), "step": 0, "b": B.copy()} | bad
    with pytest.raises(kind, match=message):
        manager.restore(into=into)
    assert not into["a"].any()


@pytest.mark.parametrize("way", ["into", "like"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float64, np.int32, np.complex64])
def test_a_cast_to_the_templates_types_is_made_only_when_asked(manager, small_pieces, way, dtype):
    saved = np.random.default_rng(0).random((50, 70), np.float32) * 99
    manager.save(1, [saved, saved])
    own = [np.zeros((70, 50), dtype).T, np.zeros_like(saved)]
    with pytest.raises(ValueError, match="pass cast=True"):
        manager.restore(**{way: own})
    assert_same(manager.restore(**{way: own}, cast=True), [saved.astype(dtype), saved])


@pytest.mark.parametrize(
    ("saved", "own"), [(W + 1j, W), (W.astype("U3"), W), (W, W.astype("M8[s]")), (W, B)], ids=range(4)
)
def test_a_cast_changes_no_shape_and_no_kind_of_value(manager, saved, own):
    manager.save(1, saved)
    with pytest.raises(ValueError, match=r"was saved$"):
        manager.restore(like=own, cast=True)


@pytest.mark.parametrize("dtype", ["bfloat16", " torch.bfloat16", ml_dtypes.bfloat16])
def test_dtype_converts_floats_alone(manager, dtype):
    kept = [M, np.array(1001.0), W.astype(ml_dtypes.float8_e4m3fn), np.float32(0.1), b"ab"]
    manager.save(1, {"a": W, "tied": W, "kept": kept})
    found = manager.restore(dtype=dtype)
    assert_same(found, dict.fromkeys(["a", "tied"], W.astype(ml_dtypes.bfloat16)) | {"kept": kept})
    assert found["a"] is found["tied"]
    found = manager.restore(like={"a": W, "tied": None, "kept": None}, dtype=dtype)
    assert (found["a"].dtype, found["tied"].dtype) == (W.dtype, ml_dtypes.bfloat16)
    with pytest.raises(ValueError, match="Bad value for dtype"):
        manager.restore(dtype=np.int8)


def test_a_cast_makes_no_array_of_the_stored_type(manager):
    manager.save(1, saved := np.ones(4 * MIB))
    tracemalloc.start()
    try:
        manager.restore(dtype="float16")
        assert tracemalloc.get_traced_memory()[1] < saved.nbytes * 0.7
    finally:
        tracemalloc.stop()


Adam = namedtuple("Adam", "count mean")


def layers(count, value):
    return {"layers": [{"w": np.full(2, value)} for _ in range(count)], "step": value}


@pytest.mark.parametrize("way", ["into", "like"])
@pytest.mark.parametrize(
    ("own", "message"),
    [
        (layers(2, 0), r"There is no \w+\['layers'\]\[2\]"),
        (layers(5, 0), r"Nothing was saved for \w+\['layers'\]\[3\] and 1 more"),
        ({"layers": layers(3, 0)["layers"]}, r"There is no \w+\['step'\]"),
        (layers(3, 0) | {"epoch": 0}, r"Nothing was saved for \w+\['epoch'\]"),
    ],
)
def test_keys_must_match_unless_strict_is_off(manager, way, own, message):
    manager.save(1, layers(3, 1))
    own, before = copy.deepcopy(own), own
    with pytest.raises(KeyError, match=message):
        manager.restore(**{way: own})
    assert_same(own, before)
    result = manager.restore(**{way: own}, strict=False)
    filled = own if way == "into" else result
    assert list(filled) == list(before)
    assert [layer["w"][0] for layer in filled["layers"]] == [1, 1, 1, 0, 0][: len(before["layers"])]


@pytest.mark.parametrize(
    "holder", [Adam, lambda *items: items, lambda a, b: MappingProxyType({"count": a, "mean": b})]
)
def test_what_into_cannot_change_is_refused_and_like_makes_it_anew(manager, holder):
    manager.save(1, {"params": {"w": np.ones(2)}, "opt": (Adam(3, np.ones(2)), ())})
    own = {"params": defaultdict(list, w=np.zeros(2)), "opt": (holder(0, np.zeros(2)), ())}
    with pytest.raises(TypeError, match=r"into\['opt'\]\[0\]\['count'\].*like="):
        manager.restore(into=own)
    new = manager.restore(like=own)
    assert (type(new["opt"][0]), new["params"].default_factory) == (type(own["opt"][0]), list)
    for tree, expected in [(own, [0, 0, 0]), (new, [2, 3, 2])]:
        count, mean = children_of(tree["opt"][0]).values()
        assert [tree["params"]["w"].sum(), count, mean.sum()] == expected
    with pytest.raises(ValueError, match="not both"):
        manager.restore(into=own, like=own)


def test_into_fills_a_new_optimizers_state_and_the_arrays_of_tuples(manager):
    groups = [{"betas": (0.9, 0.99), "lr": 0.1, "initial_lr": 1.0}]
    manager.save(1, saved := {"state": {0: {"mean": M}}, "groups": groups, "pair": Adam(B, None)})
    pair = Adam(np.zeros_like(B), None)
    manager.restore(into=(into := {"state": {}, "groups": [{"betas": (0.0, 0.0), "lr": 0.0}], "pair": pair}))
    assert_same(into, saved)
    assert into["pair"] is pair


@pytest.mark.parametrize("room", [0, 13_000, MIB])
def test_damage_leaves_into_untouched(manager, fs, root, small_pieces, monkeypatch, room):
    monkeypatch.setattr(restore, "_MAX_STAGED_BYTES", room)
    monkeypatch.setattr(restore, "spare_bytes", lambda: 0)
    for step in (1, 2):
        manager.save(step, state_of(step, frozen=False))
    flip(fs, shard_with(fs, root, 2, "head"), -1)
    with pytest.raises(DamagedCheckpointError):
        manager.restore(into=(into := state_of(0)))
    assert_same(into, state_of(0))
    manager.restore(into=into, fallback=True)
    assert_same(into, state_of(1, frozen=False))


@pytest.mark.parametrize(
    ("spare", "most", "downloads"), [(MIB, MIB, 1), (100_000, MIB, 2), (MIB, 30_000, 2)], ids=str
)
def test_into_is_downloaded_once_if_memory_is_plentiful(manager, fs, monkeypatch, spare, most, downloads):
    monkeypatch.setattr(restore, "_MAX_STAGED_BYTES", 0)
    monkeypatch.setattr(restore, "_MAX_STAGED_WHOLE", most)
    monkeypatch.setattr(restore, "spare_bytes", lambda: spare)
    manager.save(1, saved := np.arange(5000.0))
    before = fs.stats().bytes_fetched
    manager.restore(into=(into := np.zeros(5000)))
    assert_same(into, saved)
    assert (fs.stats().bytes_fetched - before) // saved.nbytes == downloads


SPOILERS = {
    "a flipped bit": lambda fs, name: flip(fs, name, -1),
    "cut short": lambda fs, name: fs.pipe(name, fs.cat(name)[:-1]),
    "grown": lambda fs, name: fs.pipe(name, fs.cat(name) + b"x"),
    "emptied": lambda fs, name: fs.pipe(name, b""),
    "missing": lambda fs, name: fs.rm(name),
}


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("spoil", SPOILERS)
def test_damage_names_step_shard_and_tensor(connect, fs, root, tmp_path, spoil, on_disk):
    manager = connect(cache_dir=on_disk and tmp_path)
    for step in (6, 7):
        manager.save(step, {"layer": {"weight": np.full(5000, step)}})
    (name,) = shards(fs, root, 7)
    SPOILERS[spoil](fs, name)
    for call in (manager.restore, manager.verify, lambda: manager.restore(7, only="layer")):
        with pytest.raises(DamagedCheckpointError) as caught:
            call()
        message = f"Step 7 is damaged in tensor 'layer.weight' of shard {name.rpartition('/')[2]}"
        assert message in str(pickle.loads(pickle.dumps(caught.value)))
    assert manager.latest_step() == 7
    manager.verify(6)


def test_a_flip_anywhere_in_a_step_is_found(manager, fs, root):
    manager.save(1, {"w": np.ones(2), "rate": 0.25}, metrics={"loss": 1})
    for name in fs.find(root):
        for offset in range(fs.size(name)):
            flip(fs, name, offset)
            with pytest.raises(DamagedCheckpointError):
                manager.restore()
            flip(fs, name, offset)
    manager.verify()


def test_falling_back_is_explicit_and_logged(manager, fs, root, small_pieces, caplog):
    for step in range(1, 5):
        manager.save(step, state_of(step))
    fs.pipe(f"{folder(root, 4)}/manifest.json", b"")
    flip(fs, shard_with(fs, root, 3, "head"), -1)
    with pytest.raises(DamagedCheckpointError, match="manifest of step 4"):
        manager.restore()
    assert_same(manager.restore(fallback=True, into=state_of(0)), state_of(2))
    assert_same(manager.restore(3, fallback=True), state_of(2))
    assert manager.restored_step == 2
    assert "Step 3 is damaged" in caplog.text
    for step in (1, 2):
        fs.rm(shards(fs, root, step)[0])
    with pytest.raises(DamagedCheckpointError, match="step 4"):
        manager.restore(fallback=True)


def test_falling_back_passes_only_damage_and_only_from_a_step_that_exists(manager, requests):
    manager.save(1, state_of(1))
    manager.save(2, state_of(2))
    with pytest.raises(FileNotFoundError, match="step 3"):
        manager.restore(3, fallback=True)

    def refuse(kind, name):
        if "00002/shard" in name:
            raise PermissionError

    requests.before = refuse
    with pytest.raises(PermissionError):
        manager.restore(fallback=True)


@pytest.mark.parametrize("least", [100, 10_000], ids=["manifest", "shard"])
def test_bytes_spoilt_on_the_way_are_fetched_again_and_not_trusted_on_disk(
    connect, monkeypatch, tmp_path, least
):
    connect().save(1, state := [np.arange(MIB)])
    read_into, spoilt = BytesDownload.read_into, []

    def flipping_once(download, offset, target):
        read_into(download, offset, target)
        if len(target) > least and not spoilt:
            spoilt.append(offset)
            target[least // 2] ^= 1

    monkeypatch.setattr(BytesDownload, "read_into", flipping_once)
    for _ in range(2):
        assert_same(connect(cache_dir=tmp_path).restore(), state)
    assert spoilt


def test_with_a_cache_folder_ranks_download_once(connect, ranges, tmp_path):
    state = [np.full(3 * MIB + 1, index, np.uint8) for index in range(8)]
    connect().save(1, state)
    ranks = [connect(cache_dir=tmp_path, skip_instance_cache=True) for _ in range(4)]
    for restored in in_threads(4, lambda rank: ranks[rank].restore()):
        assert_same(restored, state)
    assert 24 * MIB < sum(end - start for name, start, end in ranges if "shard-" in name) < 24.1 * MIB


@pytest.mark.parametrize("pause_at", ["manifest.json", ".safetensors"])
def test_a_step_that_retention_removes_during_a_restore_is_not_damage(connect, requests, pause_at):
    trainer, evaluator = connect(keep_last=1), connect()

    def advance(kind, name):
        if kind in ("read", "stat") and name.endswith(pause_at):
            requests.before = None
            trainer.save(step := trainer.latest_step() + 1, state_of(step))

    trainer.save(1, state_of(1))
    requests.before = advance
    assert_same(evaluator.restore(), state_of(2))
    requests.before = advance
    with pytest.raises(FileNotFoundError, match="step 2"):
        evaluator.restore(2)
    requests.before = advance
    assert evaluator.latest_step() == (4 if pause_at == "manifest.json" else 3)


@pytest.mark.parametrize("call", ["latest_step", "restore"])
def test_the_latest_step_is_never_an_old_one_for_a_race_with_retention(connect, requests, call):
    trainer = connect(keep_every=10)
    trainer.save(0, 0)
    trainer.save(1, 1)

    def advance(kind, name):
        if name.endswith("00001/manifest.json"):
            requests.before = None
            trainer.save(2, 2)

    requests.before = advance
    assert getattr(connect(), call)() == 2


def test_a_copied_step_restores_under_any_name(connect, fs, root, small_pieces):
    connect("/run").save(7, state_of(7))
    for target in ("other/step-00000007", "best"):
        fs.copy(folder(f"{root}/run", 7), f"{root}/{target}", recursive=True)
    fs.rm(f"{root}/run", recursive=True)
    for place in ("/other", "/best/", "/other/step-00000007"):
        assert connect(place).steps() == list(connect(place).new_steps(timeout=0)) == [7]
        assert_same(connect(place).restore(), state_of(7))
        assert_same(connect(place).restore(7), state_of(7))
    with pytest.raises(OSError, match="one step's folder"):
        connect("/best").save(8, 0)


def test_a_manifest_of_someone_elses_in_the_root_is_no_step(manager, fs, root):
    fs.pipe(f"{root}/manifest.json", b'{"files": []}')
    assert manager.latest_step() is None
    manager.save(1, 1)
    assert manager.steps() == [1]
