"""`Codec`, and the fixed table of classes that come back from a checkpoint with no help from the user.

Any manifest can have these made by naming them, so each `build` here must be safe with any content.
"""

import argparse
import array
import datetime
import functools
import pathlib
import random
import uuid
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from warmfs.checkpoint.arrays import Unsupported
from warmfs.checkpoint.arrays import numpy as numpy_adapter
from warmfs.checkpoint.errors import Incompatible, brief, expect
from warmfs.checkpoint.state import limits

_MAX_TERM_BITS = 4096  # Making a fraction or a range takes the square of this.
_FACTORIES = {
    cls.__name__: cls for cls in (bool, int, float, str, tuple, list, set, dict, Counter, OrderedDict, deque)
}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class Codec(NamedTuple):
    """How objects of some kind turn into simpler ones, their content, and back.

    The role says how the content of a template's object meets what was saved:

    - "value": not at all. It is replaced whole, and `only` cannot reach into it.
    - "items": as a dict or list does. With "counts", its keys are data, as a `Counter`'s are.
    - "fields": key by key, and it can gain none.
    - "state": it is a copy, so it guides a new content, which is then handed to `build` or `fill`.
    - "weights": the same, but it can gain no key, and its arrays are the object's own.
    """

    role: Literal["value", "items", "counts", "fields", "state", "weights"]
    split: Callable[[Any], Any]
    # From the content and a model, which is the template's object or else a class; then any `extra`.
    build: Callable[..., Any] | None
    fill: Callable[[Any, Any], object] | None = None  # Gives the object that content, in place.
    extra: Callable[[Any], int | str | None] | None = None  # What else `build` needs.
    check: Callable[[Any, Any], None] | None = None  # Is given the object and the stored content.
    # From the object, its content and the stored one, a better template than that content.
    guide: Callable[[Any, Any, dict[Any, Any]], Any] | None = None


def refill(own: Any, content: Any) -> None:
    own.clear()
    (own.update if hasattr(own, "update") else own.extend)(content)


def _value(split: Callable[[Any], Any], kind: type, build: Callable[..., Any], **more: Any) -> Codec:
    """`kind` is the class of the content."""
    return Codec(
        "value", split, lambda content, _, *extra: build(expect(content, kind, "it"), *extra), **more
    )


def _terms(*terms: Any) -> tuple[int, ...]:
    if any(expect(each, int, "a term").bit_length() > _MAX_TERM_BITS for each in terms):
        raise Unsupported(f"made of integers of more than {_MAX_TERM_BITS} bits")
    return terms


def _members(members: Any) -> list[Any]:
    limits.check_hashes(members)
    return list(members)


def _check_room(own: deque[Any], stored: Any) -> None:
    if own.maxlen is not None and len(stored) > own.maxlen:
        raise ValueError(f"has a maxlen of {own.maxlen}, but {len(stored)} items were saved")


def _factory_name(value: defaultdict[Any, Any]) -> str:
    known = (name for name, cls in _FACTORIES.items() if cls is value.default_factory)
    return next(known, "other" if value.default_factory else "")


def _defaultdict(content: Any, model: Any, factory: Any) -> Any:
    if not isinstance(model, type):
        return defaultdict(model.default_factory, content)
    items = expect(content, dict, "it")
    return items if factory == "other" else defaultdict(_FACTORIES.get(factory), items)


def _namespace(content: Any, model: Any) -> Any:
    (made := (model if isinstance(model, type) else type(model))()).__dict__.update(content)
    return made


def _clock(cls: Any) -> Codec:
    return _value(
        lambda value: (value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold),
        tuple,
        lambda parts: cls.fromisoformat(parts[0]).replace(tzinfo=parts[1], fold=parts[2]),
    )


_zone_names = functools.cache(zoneinfo.available_timezones)


def _zone(name: str) -> zoneinfo.ZoneInfo:
    """`ZoneInfo` would look for a file or a package of any name."""
    if name not in _zone_names():
        raise Incompatible(f"this machine has no time zone {brief(name)}")
    return zoneinfo.ZoneInfo(name)


def _with_state(generator: Any, setter: str, state: Any) -> Any:
    getattr(generator, setter)(state)
    return generator


def _bit_generator(state: dict[str, Any]) -> Any:
    if (name := state["bit_generator"]) not in _BIT_GENERATORS:
        raise Incompatible(f"NumPy has no generator {brief(name)}")
    # NumPy would use these as indexes, unchecked.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError
    (made := getattr(np.random, name)(0)).state = state
    return made


def _numpy_generator(get: Callable[[Any], Any], put: Callable[[Any, Any], None], build: Any) -> Codec:
    def split(value: Any) -> Any:
        if (state := get(value))["bit_generator"] not in _BIT_GENERATORS:
            raise Unsupported("a generator that is not one of NumPy's own")
        return state

    def check(own: Any, stored: Any) -> None:
        if (name := get(own)["bit_generator"]) != (saved := expect(stored, dict, "it").get("bit_generator")):
            raise ValueError(f"is a {name} generator, but {brief(saved)} was saved")

    return _value(split, dict, build, fill=put, check=check)


_NAMESPACE = Codec(
    "items", lambda value: dict(vars(value)), _namespace, lambda own, new: refill(vars(own), new)
)

TABLE: dict[str, tuple[type, Codec]] = {
    "set": (set, _value(_members, list, set, fill=refill)),
    "frozenset": (frozenset, _value(_members, list, frozenset)),
    "deque": (
        deque,
        _value(list, list, deque, fill=refill, extra=lambda each: each.maxlen, check=_check_room),
    ),
    "defaultdict": (defaultdict, Codec("counts", dict, _defaultdict, refill, _factory_name)),
    "mappingproxy": (MappingProxyType, Codec("items", dict, lambda items, _: MappingProxyType(items))),
    "Namespace": (argparse.Namespace, _NAMESPACE),
    "SimpleNamespace": (SimpleNamespace, _NAMESPACE),
    "bytearray": (bytearray, _value(bytes, bytes, bytearray, fill=refill)),
    "array": (
        array.array,
        _value(bytes, bytes, lambda data, code: array.array(code, data), extra=lambda each: each.typecode),
    ),
    "range": (range, _value(lambda x: _terms(x.start, x.stop, x.step), tuple, lambda x: range(*_terms(*x)))),
    "slice": (slice, _value(lambda x: (x.start, x.stop, x.step), tuple, lambda x: slice(*x))),
    "Decimal": (Decimal, _value(str, str, Decimal)),
    "Fraction": (
        Fraction,
        _value(lambda x: _terms(*map(int, x.as_integer_ratio())), tuple, lambda x: Fraction(*_terms(*x))),
    ),
    "date": (datetime.date, _value(str, str, datetime.date.fromisoformat)),
    "time": (datetime.time, _clock(datetime.time)),
    "datetime": (datetime.datetime, _clock(datetime.datetime)),
    "timedelta": (
        datetime.timedelta,
        _value(lambda x: (x.days, x.seconds, x.microseconds), tuple, lambda x: datetime.timedelta(*x)),
    ),
    "timezone": (
        datetime.timezone,
        _value(lambda x: x.__getinitargs__(), tuple, lambda x: datetime.timezone(*x)),
    ),
    "ZoneInfo": (zoneinfo.ZoneInfo, _value(str, str, _zone)),
    "UUID": (uuid.UUID, _value(str, str, uuid.UUID)),
    "Path": (type(pathlib.Path()), _value(str, str, pathlib.Path)),
    "PurePosixPath": (pathlib.PurePosixPath, _value(str, str, pathlib.PurePosixPath)),
    "PureWindowsPath": (pathlib.PureWindowsPath, _value(str, str, pathlib.PureWindowsPath)),
    "Random": (
        random.Random,
        _value(
            random.Random.getstate,
            tuple,
            lambda state: _with_state(random.Random(0), "setstate", state),
            fill=random.Random.setstate,
        ),
    ),
    "numpy.dtype": (np.dtype, _value(numpy_adapter.dtype_name, str, numpy_adapter.parse_dtype)),
    "numpy.type": (  # Such as np.float32, which often stands for its dtype.
        np.generic,
        _value(
            lambda cls: numpy_adapter.dtype_name(np.dtype(cls)),
            str,
            lambda name: numpy_adapter.parse_dtype(name).type,
        ),
    ),
    "numpy.Generator": (
        np.random.Generator,
        _numpy_generator(
            lambda own: own.bit_generator.state,
            lambda own, state: setattr(own.bit_generator, "state", state),
            lambda state: np.random.Generator(_bit_generator(state)),
        ),
    ),
    "numpy.RandomState": (
        np.random.RandomState,
        _numpy_generator(
            lambda own: own.get_state(legacy=False),
            np.random.RandomState.set_state,
            lambda state: _with_state(np.random.RandomState(_bit_generator(state)), "set_state", state),
        ),
    ),
}


TORCH_NAMES = frozenset(
    f"torch.{each}" for each in ("dtype", "layout", "memory_format", "Size", "device", "version", "Generator")
)


@functools.cache
def of_torch() -> dict[str, tuple[type, Codec]]:
    import torch

    def constant(cls: type) -> tuple[type, Codec]:
        def find(name: str) -> Any:
            if not isinstance(found := vars(torch).get(name), cls):
                raise Incompatible(f"this PyTorch has no {cls.__name__} {brief(name)}")
            return found

        return cls, _value(lambda value: str(value).removeprefix("torch."), str, find)

    def generator(state: Any, _: object, device: str) -> Any:
        if not (device == "cpu" or torch.get_device_module(device).is_available()):
            raise Incompatible(f"it has a random generator of {brief(device)}, which this machine lacks")
        return torch.Generator(device).set_state(state.cpu())

    version = torch.torch_version.TorchVersion
    return {
        "torch.dtype": constant(torch.dtype),
        "torch.layout": constant(torch.layout),
        "torch.memory_format": constant(torch.memory_format),
        "torch.Size": (torch.Size, _value(list, list, torch.Size)),
        "torch.device": (torch.device, _value(str, str, torch.device)),
        "torch.version": (version, _value(str.__str__, str, version)),
        "torch.Generator": (
            torch.Generator,
            Codec(
                "value",
                torch.Generator.get_state,
                generator,
                lambda own, state: own.set_state(state.cpu()),
                lambda own: own.device.type,
            ),
        ),
    }
