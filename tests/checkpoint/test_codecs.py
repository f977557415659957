"""Objects of other classes than the tree's own: what comes back with a template, the registry or neither."""

import argparse
import array
import copy
import dataclasses
import datetime
import enum
import json
import pathlib
import random
import sys
import uuid
import zoneinfo
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

from tests.checkpoint.states import assert_same, folder, sealed
from warmfs.checkpoint import DamagedCheckpointError, register_type
from warmfs.checkpoint.state import codecs

W = np.arange(3.0)
Pair = namedtuple("Pair", "left right")
Color = enum.Enum("Color", "RED GREEN")
Size = enum.IntEnum("Size", "SMALL LARGE")
Stage = enum.StrEnum("Stage", "FIT TEST")
Rights = enum.Flag("Rights", "READ WRITE")


class Text(str):
    pass


class Rows(list):
    pass


class Attributes(dict):
    __getattr__ = dict.get


class Mirrored(dict):
    def __init__(self, *items, **named):
        super().__init__(*items, **named)
        self.__dict__ = self


@dataclasses.dataclass
class Progress:
    step: int = 0
    weights: np.ndarray = None


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    rate: float = 0.0
    color: Color = Color.RED


@dataclasses.dataclass
class Doubled:
    value: int
    twice: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.twice = 2 * self.value


class Buffer:
    """Its `state_dict` gives copies, and grows."""

    def __init__(self, rows=0, width=2):
        self.rows, self.mean, self.notes = np.ones((rows, 2)), np.full(width, rows), {"fresh": not rows}

    def state_dict(self):
        return copy.deepcopy(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(codecs, "_registered", {})
    monkeypatch.setattr(codecs, "_registered_names", {})


def test_a_dataclass_whose_constructor_takes_other_arguments_comes_back(manager):
    @register_type
    @dataclasses.dataclass
    class Scaled:
        value: int
        factor: dataclasses.InitVar[int]

        def __post_init__(self, factor):
            self.value *= factor

    manager.save(1, Scaled(2, 3))
    assert manager.restore() == Scaled(6, 1)


def test_into_takes_the_state_of_numpys_global_generator(manager):
    (saved := np.random.RandomState(1)).normal()
    manager.save(1, {"random": saved.get_state()})
    manager.restore(into=(into := {"random": np.random.RandomState(2).get_state()}))
    assert_same(into["random"], saved.get_state())


def built_in():
    noon = datetime.datetime(2026, 11, 1, 1, 30, 0, 7)
    return {
        "sets": [set(), {1, "a", (2, None), b"x", frozenset([0.5])}, frozenset([Decimal(1)])],
        "queues": [deque(), deque([W, 1], maxlen=3)],
        "defaults": [defaultdict(list, a=[1]), defaultdict(None, w=W), defaultdict(Counter)],
        "ranges": [range(2**70, 0, -3), slice(None, 2.5, -1)],
        "buffers": [bytearray(b"\0\xff"), array.array("d", [0.5])],
        "numbers": [Decimal("-1.10"), Decimal("Infinity"), Fraction(-1, 3)],
        "times": [
            *(
                noon,
                noon.date(),
                noon.time(),
                datetime.timedelta(-1, 2, 3),
                noon.replace(tzinfo=datetime.UTC),
            ),
            noon.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=1), "CET")),
        ],
        "names": [uuid.UUID(int=7), pathlib.Path("a/日本"), pathlib.PureWindowsPath("C:/a")],
        "namespaces": [argparse.Namespace(rate=0.1, out=pathlib.Path("x")), SimpleNamespace(a={1})],
        "proxy": MappingProxyType({"a": 1}),
        "dtypes": [np.dtype("f4"), np.dtype(">i2"), np.dtype("U3"), np.float16],
        "keys": {
            **dict.fromkeys(
                [0.5, True, None, (1, ("a", 2.0)), b"\0", 1j, frozenset([3]), noon, Fraction(1, 3)], 1
            ),
            np.int64(5): W,
            np.float32(2.5): {np.str_("s"): 2},
        },
        "milestones": Counter([5.0, 8.0, np.int64(9)]),
        "ordered": OrderedDict({0.5: 1}),
    }


@pytest.mark.parametrize("name", built_in())
def test_a_built_in_type_needs_no_help(manager, name):
    manager.save(1, state := {"x": built_in()[name]}, wait=False)
    assert_same(manager.restore(), state)
    assert_same(manager.restore(like=copy.copy(state)), state)
    assert repr(manager.restore()) == repr(state) or name == "sets"  # With its maxlen, factory or zone.
    for into in ({"x": None}, {"x": built_in()[name]}):
        manager.restore(into=into)
        assert_same(into, state)


@pytest.mark.skipif("Europe/Paris" not in zoneinfo.available_timezones(), reason="This machine has no zones.")
def test_a_time_keeps_its_zone_and_fold(manager):
    manager.save(
        1, time := datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    )
    assert repr(manager.restore()) == repr(time)


@pytest.mark.parametrize(
    "make",
    [
        random.Random,
        np.random.RandomState,
        np.random.default_rng,
        *(
            lambda seed, cls=cls: np.random.Generator(cls(seed))
            for cls in (np.random.MT19937, np.random.Philox, np.random.SFC64)
        ),
    ],
)
def test_a_random_generator_goes_on(manager, make):
    (saved := make(1)).random()
    manager.save(1, saved)
    manager.restore(into=(own := make(2)))
    assert own.random() == manager.restore().random() == saved.random()


USERS = [  # What is saved, a template, and what comes back with no class.
    (Color.GREEN, Color.RED, 2),
    (Size.LARGE, Size.SMALL, 2),
    (Stage.TEST, Stage.FIT, "test"),
    (Rights.READ | Rights.WRITE, Rights.READ, 3),
    (Text("a"), Text(), "a"),
    (Rows([1, 2]), Rows(), [1, 2]),
    (UserList([1, 2]), UserList([0]), [1, 2]),
    (Attributes(a=1), Attributes(a=0), {"a": 1}),
    (Mirrored(a=1), Mirrored(a=0), {"a": 1}),
    (UserDict(a=1), UserDict(), {"a": 1}),
    (Progress(3), Progress(), {"step": 3, "weights": None}),
    (Settings(0.5, Color.GREEN), Settings(), {"rate": 0.5, "color": 2}),
    (Doubled(2), Doubled(0), {"value": 2, "twice": 4}),
    (Pair(1, 2), Pair(0, 0), (1, 2)),
]


@pytest.mark.parametrize(("saved", "own", "plain"), USERS, ids=lambda each: type(each).__name__)
def test_a_class_comes_from_the_template_or_the_registry(manager, saved, own, plain):
    manager.save(1, {"x": saved})
    assert_same(manager.restore(), {"x": plain})
    before, into = repr(own), {"x": copy.deepcopy(own)}
    assert_same(found := manager.restore(like={"x": own}), {"x": saved})
    assert getattr(found["x"], "a", None) == getattr(saved, "a", None)
    assert repr(own) == before
    manager.restore(into=into)
    assert_same(into, {"x": saved})
    register_type(type(saved)), register_type(Color)
    manager.save(2, {"x": saved})
    assert_same(manager.restore(), {"x": saved})


def test_a_class_anywhere_in_the_template_serves_keys_members_and_longer_lists(manager):
    state = {"by": {Color.GREEN: W, Size.LARGE: 1}, "set": {Settings(1.0)}, "log": [Progress(1), Progress(2)]}
    manager.save(1, state)
    into = {"by": {Color.GREEN: 0 * W, Size.LARGE: 0}, "set": {Settings()}, "log": [Progress()]}
    manager.restore(into=into)
    assert_same(into, state)
    with pytest.raises(TypeError, match=r"state\['by'\] cannot be told apart.*register_type"):
        manager.restore()
    manager.save(2, state["set"])
    assert manager.restore() == {(1.0, 1)}


def test_into_keeps_each_mutable_object(manager):
    def objects(n):
        weights = np.full(2, n)
        return (
            Progress(n, weights),
            {n},
            deque([n]),
            bytearray(n),
            SimpleNamespace(n=n),
            defaultdict(int, {n: n}),
        )

    manager.save(1, objects(1))
    weights = (into := objects(2))[0].weights
    manager.restore(into=into)
    assert_same(into, objects(1))
    assert into[0].weights is weights


@pytest.mark.parametrize(
    ("saved", "own", "kind", "message"),
    [
        (Progress(), Settings(), KeyError, r"Nothing was saved for into\[1\]\['rate'\]"),
        ({"step": 1, "weights": None, "more": 2}, Progress(), KeyError, r"There is no into\[1\]\['more'\]"),
        (Settings(1.0), Settings(), TypeError, r"into\[1\]\['rate'\].*like="),
        (deque("abc"), deque(maxlen=2), ValueError, r"into\[1\] has a maxlen of 2"),
        (np.random.default_rng(0), np.random.Generator(np.random.SFC64()), ValueError, "SFC64 generator"),
        (Buffer(width=3), Buffer(), ValueError, r"into\[1\]\['mean'\]"),
        ({"rows": W}, Buffer(), KeyError, r"Nothing was saved for into\[1\]\['mean'\]"),
        (7, Buffer(), KeyError, r"No state was saved for into\[1\]"),
        ({"w": W}, object(), TypeError, r"into\[1\] is of type object"),
    ],
)
def test_an_object_that_does_not_fit_is_refused_before_anything_changes(manager, saved, own, kind, message):
    manager.save(1, (W, saved))
    with pytest.raises(kind, match=message):
        manager.restore(into=(into := (0 * W, own)))
    assert not into[0].any()


def test_only_reaches_into_objects(manager):
    manager.save(1, {"progress": Progress(3, W), "buffer": Buffer(2)})
    assert_same(manager.restore(only="progress.weights"), {"progress": {"weights": W}})
    into = {"progress": Progress(0, 0 * W), "buffer": Buffer()}
    manager.restore(only=["progress/step", "buffer/mean"], into=into)
    assert_same(into["progress"], Progress(3, 0 * W))
    assert_same(vars(into["buffer"]), vars(Buffer()) | {"mean": np.full(2, 2)})


@pytest.mark.parametrize("as_dict", [False, True])
def test_an_object_stands_for_its_state_dict(manager, fs, root, as_dict):
    (saved := Buffer(3)).notes = {"seen": {1}, "best": W}
    manager.save(1, saved.state_dict() if as_dict else saved)
    assert_same(manager.restore(), vars(saved))
    own = Buffer()
    assert manager.restore(into=own) is own
    assert_same(vars(own), vars(saved))
    with pytest.raises(TypeError, match="pass it as into="):
        manager.restore(like=own)


class Meter:
    def __init__(self, total):
        self.total = total


def test_a_registered_type(manager):
    with pytest.raises(TypeError, match=r"state\['m'\]: it is of type Meter.*register_type"):
        manager.save(1, {"m": Meter(W)})
    assert register_type(Meter, lambda meter: meter.total, Meter, name="meter") is Meter
    manager.save(1, {"m": Meter(W)})
    manager.restore(into=(into := {"m": Meter(0 * W)}))
    for found in (manager.restore(), manager.restore(like={"m": Meter(0 * W)}), into):
        assert_same(found["m"].total, W)
    codecs._registered_names.clear()
    assert_same(manager.restore(), {"m": W})


@pytest.mark.parametrize(
    ("arguments", "named", "message"),
    [
        ([Meter], {}, "needs two functions"),
        ([Progress, vars], {}, "needs two functions"),
        ([Meter(0)], {}, "takes a class"),
        ([set, list, set], {}, "built in"),
        ([Progress], {"name": "Path"}, "built in"),
    ],
)
def test_a_bad_registration(arguments, named, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_type(*arguments, **named)


def with_state(manager, fs, root, node):
    manager.save(1, None)
    name = f"{folder(root, 1)}/manifest.json"
    fs.pipe(name, sealed(json.loads(fs.cat(name)) | {"version": 2, "state": node}))


@pytest.mark.parametrize("kind", ["object", "value"])
@pytest.mark.parametrize("name", ["this.Zen", "builtins.print", f"{__name__}.Progress", "torch.load"])
def test_a_manifest_can_have_nothing_imported_or_called(manager, fs, root, capsys, kind, name):
    with_state(manager, fs, root, {kind: name, "content": "text"})
    modules = set(sys.modules)
    assert manager.restore() == "text"
    assert not {"this", "torch"} & (sys.modules.keys() - modules)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bytearray", 2**40),
        ("Fraction", {"tuple": ["1e999999999"]}),
        ("Fraction", {"tuple": [{"int": hex(3**9999)}, 7]}),
        ("Fraction", {"tuple": [1, 0]}),
        ("Decimal", "many"),
        ("datetime", {"tuple": []}),
        ("defaultdict", 1),
        ("numpy.Generator", {"dict": [["bit_generator", "MT19937"], ["state", {"dict": [["pos", 2**30]]}]]}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_built_in_type_with_the_wrong_content_is_damage(manager, fs, root, name, content):
    with_state(manager, fs, root, {"value": name, "content": content})
    with pytest.raises(DamagedCheckpointError, match=f"Step 1 cannot be read: .*(is not a {name}|should be)"):
        manager.restore()
