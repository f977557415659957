"""What comes back, and what is refused."""

import math
import random
from collections import Counter, OrderedDict, deque, namedtuple
from fractions import Fraction
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from tests.checkpoint.states import assert_same
from tests.helpers import run_python

Moments = namedtuple("Moments", "count mean")
GRID = np.arange(24 * 50, dtype=np.float32).reshape(4, 6, 50)


def with_metadata():
    ordered = OrderedDict(b=np.ones(2), a=1)
    ordered._metadata = OrderedDict([("", {"version": 1}), ("norm", {"version": 2})])
    return ordered


VALUES = {
    "scalars": [None, True, False, 0, -1, 1.0, -0.0, 1e-320, 0.1, 1 - 2j, complex(math.nan, -math.inf)],
    "not finite": [math.inf, -math.inf, math.nan],
    "huge integers": {2**53 + 1: -(2**200), "too long for str": 10**5000},
    "text": [
        "",
        "日本\0\n\x1b",
        "\udc80",
        {"\ud83d\ude00": 1, "\U0001f600": 2},
        "nan",
        {"array": "x"},
        {"int": "0x1"},
    ],
    "bytes": [b"", b"\0\xff", random.Random(0).randbytes(5000)],
    "containers": [[], (), {}, OrderedDict(), Counter(), ((1,), [2])],
    "keys": {1: "int", "1": "str", -1: None, "": 0, "__metadata__": b"x"},
    "names that collide": {
        "a.b": np.ones(1),
        "a": {"b": np.zeros(1)},
        "a.b#2": np.ones(2),
        "\udc80": np.ones(3),
    },
    "ordered": with_metadata(),
    "counter": Counter({30: 1, 80: 2, 5: 0}),
    "numpy scalars": [
        *(np.float32(0.1), np.float64("nan"), np.uint64(2**64 - 1), np.bool_(True), np.complex128(1j)),
        *(np.str_("é"), np.str_(""), np.bytes_(b"a"), np.datetime64("2026-01-01"), ml_dtypes.bfloat16(1.5)),
    ],
    "dtypes": [
        GRID.astype(code) for code in ["?", "i1", "u2", "i4", "u8", "f2", "f8", "c8", "c16", "g", ">f4"]
    ],
    "other dtypes": [np.array(["a", "日本語"]), np.array([b"abc"]), np.arange(3).astype("M8[ms]")],
    "ml_dtypes": [
        (GRID % 8).astype(getattr(ml_dtypes, name))
        for name in ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"]
    ],
    "shapes": [np.array(3.0), np.zeros(0), np.zeros((2, 0, 3), np.complex128), np.array(1j)],
    "strides": [GRID.T, GRID[::-1, 1::2, ::3], np.broadcast_to(GRID[0, 0], (7, 50)), GRID.astype("U5").T],
    "generators": [
        random.Random(1).getstate(),
        np.random.default_rng(1).bit_generator.state,
        np.random.RandomState(1).get_state(),
    ],
    "a bare array": GRID,
    "a bare scalar": None,
}


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("name", VALUES)
def test_it_comes_back_exactly(connect, small_pieces, name, wait):
    with connect(part_size=1001) as manager:  # Parts then end inside elements.
        manager.save(1, VALUES[name], wait=wait)
    assert_same(connect().restore(), VALUES[name])


ARRAYS = numpy_st.arrays(numpy_st.scalar_dtypes(), numpy_st.array_shapes(min_dims=0, min_side=0, max_side=9))
STATES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | ARRAYS
    | ARRAYS.map(np.transpose),
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(STATES)
def test_any_nesting_comes_back(manager, small_pieces, state):
    manager.save(1, state, overwrite=True)
    assert_same(manager.restore(), state)


def test_tied_arrays_are_stored_once_and_come_back_tied(manager, fs):
    array = np.arange(100_000.0)
    manager.save(1, {"a": array, "b": [array[:]], "equal": array[:10].copy()})
    assert fs.stats().bytes_uploaded < 1.01 * array.nbytes
    state = manager.restore()
    assert state["a"] is state["b"][0]
    assert not np.shares_memory(state["a"], state["equal"])
    assert state["a"].flags.writeable


def test_a_namedtuple_gets_its_class_from_like(manager):
    manager.save(1, {"moments": Moments(3, np.ones(2))})
    assert_same(manager.restore(), {"moments": (3, np.ones(2))})
    assert_same(
        manager.restore(like={"moments": Moments(0, np.zeros(2))}), {"moments": Moments(3, np.ones(2))}
    )
    swapped = namedtuple("Swapped", "mean count")
    assert_same(manager.restore(like={"moments": swapped(None, None)})["moments"], swapped(np.ones(2), 3))
    with pytest.raises(ValueError, match=r"like\['moments'\] has the fields"):
        manager.restore(like={"moments": namedtuple("Other", "a b")(0, 0)})


class Labelled(dict):
    def __init__(self):
        self.label = "would be lost"


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize(
    "value",
    [
        *(object(), print, Labelled, Labelled(), {object(): 0}, {(1, print): 0}, {print}, deque([print])),
        *(SimpleNamespace(call=print), np.dtype(object), Fraction(1, 3**9999), random.SystemRandom()),
        *(
            np.array([None]),
            np.zeros(1, "i4,f4"),
            np.zeros(1, "i4,f4")[0],
            np.ma.array([1]),
            *([] if hasattr(np, "MAXDIMS") else [np.ones((1,) * 64, "c16")]),  # NumPy 1 stops at 32.
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_by_its_key_before_any_request(manager, requests, value, wait):
    with pytest.raises(TypeError, match=r"Cannot save state\['optimizer'\]\[1\]\[7\]"):
        manager.save(1, {"model": np.ones(3), "optimizer": [0, {7: value}]}, wait=wait)
    assert requests.made == []


def test_the_deepest_state_is_taken_and_a_deeper_one_or_a_cycle_refused(manager):
    state = np.ones(1)
    for depth in range(64):
        state = [{"k": state}, (state,), [state]][depth % 3]
    manager.save(1, state)
    assert_same(manager.restore(), state)
    cycle = []
    cycle += [cycle, cycle]
    for bad in ([state], cycle):
        with pytest.raises(ValueError, match="more than 64 deep"):
            manager.save(2, bad)


def test_libraries_are_imported_only_when_met():
    script = """
        import sys, warmfs
        print("numpy" in sys.modules)
        import numpy
        manager = warmfs.checkpoint.CheckpointManager("memory://run")
        manager.save(1, [numpy.ones(1)])
        imported = {"torch", "jax", "ml_dtypes"} & sys.modules.keys()
        print(manager.restore(), imported, warmfs.checkpoint.__all__)
    """
    public = ["CheckpointManager", "DamagedCheckpointError", "load_safetensors", "register_type"]
    public.append("save_safetensors")
    assert run_python(script).stdout.splitlines() == ["False", f"[array([1.])] set() {public}"]


def test_without_numpy_the_error_names_the_extra():
    script = "import sys, warmfs; sys.modules['numpy'] = None; warmfs.checkpoint"
    assert "Install warmfs[checkpoint]" in run_python(script).stderr
