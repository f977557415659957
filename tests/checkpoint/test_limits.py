"""What a manifest may cost: long plain states are cheap, and whatever is past a limit is refused."""

import errno
import gc
import json
import sys
from collections import deque
from decimal import Decimal

import numpy as np
import pytest

from tests.checkpoint.states import assert_same, folder, sealed
from tests.helpers import MIB, run_python
from warmfs.checkpoint import CheckpointManager, DamagedCheckpointError, errors
from warmfs.checkpoint.state import destinations, limits

PRIME = sys.hash_info.modulus
LONG = {
    "integers": lambda n: list(range(n)),
    "floats": lambda n: tuple(each / 7 for each in range(n)),
    "mixed": lambda n: [0, None, "a", 0.5, True] * (n // 5),
    "a set": lambda n: set(map(str, range(n))),
    "a deque": lambda n: deque(range(n)),
    "a dict": lambda n: dict.fromkeys(range(n), 0.5),
    "short lists": lambda n: [[each, [0.5]] for each in range(n)],
}


def calls_of(function):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(None) if event == "call" else None)
    try:
        return function(), len(calls)
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("way", [None, "into", "like"])
@pytest.mark.parametrize("name", LONG)
def test_a_long_plain_container_is_restored_with_no_call_for_each_item(manager, name, way):
    manager.save(1, state := {"w": np.ones(1), "x": LONG[name](5000)})
    template = {way: {"w": np.zeros(1), "x": LONG[name](5000)}} if way else {}
    found, calls = calls_of(lambda: manager.restore(**template))
    assert (type(found["x"]), found["x"]) == (type(state["x"]), state["x"])
    assert calls < 2500
    assert gc.isenabled()


def test_a_background_save_has_its_own_copy_of_long_lists(manager, requests):
    state = {"rows": [[each] for each in range(200)]}
    requests.before = lambda *_: state["rows"][0].clear()
    manager.save(1, state, wait=False)
    assert manager.restore()["rows"][0] == [0]


def test_very_many_short_bytes_take_no_tensor_each(manager, monkeypatch):
    monkeypatch.setattr("warmfs.checkpoint.state.encoder._MANY_TENSORS", 10)
    monkeypatch.setattr(limits, "MAX_TENSORS", 10)
    manager.save(1, state := [bytes([each]) for each in range(99)])
    assert manager.restore() == state


PAST_A_LIMIT = [
    ("MAX_VALUES", lambda: list(range(200)), "values"),
    ("MAX_VALUES", lambda: [np.ones(1) for _ in range(20)], "values"),
    ("MAX_CONTAINERS", lambda: [[]] * 100, "lists and objects"),
    ("MAX_TENSORS", lambda: [np.ones(1) for _ in range(101)], "(arrays|tensors)"),
    ("MAX_INT_BITS", lambda: 2**100, "bits in an integer"),
    ("MAX_EQUAL_HASHES", lambda: {each * PRIME: 0 for each in range(101)}, "one hash"),
    ("MAX_EQUAL_HASHES", lambda: {(0.5, each * PRIME): 0 for each in range(101)}, "one hash"),
    ("MAX_EQUAL_HASHES", lambda: {Decimal(each * PRIME): 0 for each in range(101)}, "one hash"),
    ("MAX_EQUAL_HASHES", lambda: {each * PRIME for each in range(101)}, "one hash"),
]


@pytest.mark.parametrize(("limit", "make", "what"), PAST_A_LIMIT)
def test_save_and_restore_have_the_same_limits_and_one_way_to_lift_them(
    manager, requests, monkeypatch, limit, make, what
):
    monkeypatch.setattr(limits, limit, 100)
    manager.save(1, None)
    requests.made.clear()
    message = f"more than 100 .*{what}.*WARMFS_TRUST_MANIFESTS=1"
    with pytest.raises(ValueError, match=message):
        manager.save(2, state := {"x": make()})
    assert requests.made == []
    with monkeypatch.context() as lifted:
        lifted.setenv("WARMFS_TRUST_MANIFESTS", "1")
        manager.save(2, state)
        assert_same(CheckpointManager(manager._run.url).restore(), state)
    with pytest.raises(OSError, match=message) as caught:
        manager.restore(fallback=True)
    assert not isinstance(caught.value, DamagedCheckpointError)


def test_a_manifest_past_a_limit_with_a_bad_checksum_is_damage(manager, fs, root, monkeypatch):
    manager.save(1, "sound")
    manager.save(2, [[]] * 200)
    monkeypatch.setattr(limits, "MAX_CONTAINERS", 100)
    fs.pipe(name := f"{folder(root, 2)}/manifest.json", fs.cat(name).replace(b"[]", b"[0]", 1))
    assert manager.restore(fallback=True) == "sound"


def test_a_state_that_holds_one_list_very_many_times(manager, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 1000)
    state = []
    for _ in range(60):
        state = [state, state]
    with pytest.raises(ValueError, match=r"Cannot save state\[0\]\[0\].*more than 1,000 values"):
        manager.save(1, state)


@pytest.mark.parametrize("piece", [1, 2, 3, 7, MIB])
def test_what_is_inside_strings_is_not_counted(monkeypatch, piece):
    monkeypatch.setattr(limits, "MIB", piece)
    monkeypatch.setattr(limits, "MAX_CONTAINERS", 2)
    texts = ["\\", '\\"[[', '"{{', "\\\\", "[" * 300, "1" * 99, "é\n"]
    limits.check_json(json.dumps([texts]).encode())
    with pytest.raises(limits.TooLarge):
        limits.check_json(json.dumps([texts, []]).encode())


def claim(record, size):
    """Makes the one tensor that many bytes."""
    (shard,) = record["shards"]
    shard["tensors"][0].update(shape=[size], checksums=["0" * 32] * (size // record["block_size"]))
    shard["size"] = shard["header_size"] + size
    return record


def write_costly_manifests(path):
    def write(name, change, state=None):
        CheckpointManager(path / name).save(1, np.ones(1, np.uint8) if state is None else state)
        file = path / name / "step-00000001/manifest.json"
        text = change(record := json.loads(file.read_bytes()))
        file.write_bytes(sealed(record, text if isinstance(text, str) else None))
        return record

    def with_text(field, text):
        return lambda record: (record.update({field: "@"}), text)[1]

    write("lists", with_text("state", "[" + "[]," * (10**7 // 3) + "0]"))
    write("values", with_text("state", "[" + "0," * 10**7 + "0]"))
    write("deep", with_text("state", "[" * 10**5 + "]" * 10**5))
    write("digits", with_text("state", "1" * 10**6))
    write("hex", with_text("state", '{"int":"0x' + "f" * 10**6 + '"}'))
    write("keys", with_text("state", json.dumps({"dict": [[each * PRIME, 0] for each in range(50_000)]})))
    write("shards", with_text("shards", "[" + '{"tensors":[]},' * 100_000 + '{"tensors":[]}]'))
    write("tensors", with_text("shards", '[{"tensors":[' + "0," * 500_000 + "0]}]"))
    write("array", lambda record: claim(record, 2**36))
    write("bytes", lambda record: claim(record, 2**36), b"x")
    (shard,) = write("real", lambda record: claim(record, 2**36))["shards"]
    with open(path / "real/step-00000001" / shard["name"], "r+b") as file:
        file.truncate(shard["size"])  # It takes no room.


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
def test_costly_manifests_with_good_checksums_are_refused_under_a_cap_on_memory(tmp_path):
    write_costly_manifests(tmp_path)
    script = """
        import pathlib, resource, sys, threading
        from warmfs.checkpoint import CheckpointManager
        sys.setrecursionlimit(10**6)
        sys.set_int_max_str_digits(0)
        threading.stack_size(2**20)  # The cap counts untouched stacks, and the number of threads varies.
        managers = {path.name: CheckpointManager(path) for path in pathlib.Path(sys.argv[1]).iterdir()}
        managers["real"].steps()
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 200 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
        for name, manager in managers.items():
            try:
                manager.restore()
            except OSError as error:
                print(name, type(error).__name__, error)
    """
    result = run_python(script, tmp_path, MALLOC_ARENA_MAX="1")
    found = dict(line.split(" ", 1) for line in result.stdout.splitlines())
    for name, message in {
        "lists": "more than 3,000,000 lists and objects",
        "values": "more than 10,000,000 values",
        "deep": "nested too deeply",
        "digits": "a number has 64 digits",
        "hex": "bits in an integer",
        "keys": "more than 64 keys or members with one hash",
        "shards": "more than 100,000 shards",
        "tensors": "more than 500,000 tensors",
        "array": "Step 1 is damaged in tensor",
        "bytes": "bytes, not 68,719,476",
        "real": "Step 1 does not fit in memory, at state of 64",
    }.items():
        assert message in found.get(name, result.stderr)


def test_a_manifest_within_the_limits_that_does_not_fit_is_no_damage(manager, monkeypatch):
    manager.save(1, 1)
    monkeypatch.setattr(errors, "parse_object", lambda data: bytes(2**62))
    with pytest.raises(OSError, match="The manifest of step 1 does not fit in memory") as caught:
        manager.restore(fallback=True)
    assert caught.value.errno == errno.ENOMEM


def test_arrays_that_together_would_not_fit_the_machine(manager, monkeypatch):
    manager.save(1, state := {name: np.ones(1000, np.uint8) for name in "abc"})
    monkeypatch.setattr(destinations, "_LARGE_BYTES", 1)
    monkeypatch.setattr(destinations, "machine_bytes", lambda: 2500)
    with pytest.raises(OSError, match=r"does not fit in memory, at state\['c'\]") as caught:
        manager.restore()
    assert caught.value.errno == errno.ENOMEM
    assert list(manager.restore(only=["a", "b"])) == ["a", "b"]
    assert list(manager.restore(into=state)) == ["a", "b", "c"]
