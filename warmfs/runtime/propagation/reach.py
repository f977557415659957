"""The objects that some running code can be seen to use, which tells whether it can check on a feeder."""

import contextlib
import functools
import gc
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Set
from types import CodeType, FrameType, FunctionType, MethodType

from warmfs.runtime.propagation import frames

_CONTAINERS = list, tuple, set, dict
_IS_HEAP_TYPE = 1 << 9
_MAX_DEPTH = 3
_MAX_FUNCTIONS = 128
_MAX_CALLS = 4096  # A method is read once for each object.
_MAX_OBJECTS = 1024  # That are looked into, at one step.
_MAX_CONTAINER_BYTES = 4096  # A larger one holds data, and no threads.
_KNOWING_NO_FEEDER = sys.stdlib_module_names | {"warmfs"}
_WRAPPED = {
    property: "fget",
    functools.cached_property: "func",
    staticmethod: "__func__",
    classmethod: "__func__",
}
_LOADS = ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")


def used_by(stack: list[FrameType], always_named: Set[str]) -> list[object]:
    """Its variables, the globals and attributes that it or its callees use, and their items."""
    search = _Search()
    with contextlib.suppress(
        Exception
    ):  # These are anybody's objects, and an error would cost a queue's item.
        for frame in stack:
            search.found |= {id(each): each for each in frame.f_locals.values()}
            search.read(frame.f_code, frame.f_locals, frame.f_globals)
        search.read_calls()
        for _ in range(_MAX_DEPTH):
            search.pass_on(search.take(search.passed.values(), search.names))
            search.read_calls()
            search.take(search.found.values(), always_named)
    return list(search.found.values())


class _Search:
    def __init__(self) -> None:
        self.found: dict[int, object] = {}
        # What has been handed on or stored may come back under any name, so all of `names` count for it.
        self.passed: dict[int, object] = {}
        self.names: set[str] = set()
        self._unread: deque[tuple[FunctionType, object]] = deque()
        self._called: set[tuple[FunctionType, int]] = set()
        self._functions: set[FunctionType] = set()

    def read(self, code: CodeType, own: Mapping[str, object], module: Mapping[str, object]) -> None:
        for variable, *attributes in _paths_in(code):
            is_own = variable in own or variable in code.co_varnames + code.co_cellvars + code.co_freevars
            values = [(own if is_own else module).get(variable)]
            self.found[id(values[0])] = values[0]
            for name in attributes:
                values = self.take(values, {name})
            self.pass_on(values)
        self.names.update(*(each.co_names for each in _with_nested(code)))

    def take(self, values: Iterable[object], names: Set[str]) -> list[object]:
        """Those attributes. A method or a property among them counts as called."""
        parts = []
        for value in list(values)[:_MAX_OBJECTS]:
            for method in _methods_of(type(value), names):
                self._call(method, value)
            parts += _parts_of(value, names)
        self.found |= {id(each): each for each in parts}
        return parts

    def pass_on(self, values: list[object]) -> None:
        for value in values:
            self.passed[id(value)] = value
            if type(value) is MethodType:
                self._call(value.__func__, value.__self__)
            else:
                self._call(value, None)

    def read_calls(self) -> None:
        while self._unread:
            function, owner = self._unread.popleft()
            code, cells = function.__code__, map(gc.get_referents, function.__closure__ or ())
            own = {name: next(iter(cell), None) for name, cell in zip(code.co_freevars, cells, strict=True)}
            if code.co_argcount:
                own[code.co_varnames[0]] = owner
            if not code.co_argcount or "super" in code.co_names:  # Such as a decorator's wrapper.
                self.pass_on([owner])
            self.read(code, own, function.__globals__)

    def _call(self, function: object, owner: object) -> None:
        if type(function) is not FunctionType or len(self._called) >= _MAX_CALLS:
            return
        key, package = (function, id(owner)), str(function.__globals__.get("__name__")).partition(".")[0]
        has_room = function in self._functions or len(self._functions) < _MAX_FUNCTIONS
        if has_room and key not in self._called and package not in _KNOWING_NO_FEEDER:
            self._called.add(key)
            self._functions.add(function)
            self._unread.append((function, owner))


@functools.lru_cache(_MAX_FUNCTIONS)
def _paths_in(code: CodeType) -> list[list[str]]:
    """Each use of a variable, with the attributes that follow: `self.file.close` has three names."""
    paths: list[list[str]] = []
    for each in _with_nested(code):
        path: list[str] = []
        cells = each.co_cellvars + each.co_freevars  # Python 3.13 loads one as a variable to make a closure.
        unknown = () if each is code else each.co_varnames + each.co_cellvars
        for step in frames.steps_of(each):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(step.argval)
            elif step.opname in _LOADS or "LOAD_FAST" in step.opname:
                for name in step.argval if type(step.argval) is tuple else [step.argval]:
                    path = [name]
                    if name not in unknown and (step.opname in _LOADS or name not in cells):
                        paths.append(path)
            elif step.opname != "EXTENDED_ARG":
                path = []
    return paths


def _with_nested(code: CodeType) -> list[CodeType]:
    """With its lambdas and comprehensions. A named function counts only where it is used."""
    found = [code]
    for each in found:
        found += [inner for inner in each.co_consts if type(inner) is CodeType and inner.co_name[0] == "<"]
    return found


def _methods_of(kind: type, names: Set[str]) -> list[object]:
    """Those that are overridden count too, since `super` leads to them."""
    if not kind.__flags__ & _IS_HEAP_TYPE:  # It is compiled, like most data.
        return []
    members = [vars(base)[name] for base in kind.__mro__ for name in vars(base).keys() & names]
    return [getattr(each, _WRAPPED[type(each)]) if type(each) in _WRAPPED else each for each in members]


def _parts_of(value: object, names: Set[str]) -> list[object]:
    """Of an object with slots, all attributes count."""
    if type(value) in _CONTAINERS:
        return gc.get_referents(value) if sys.getsizeof(value) <= _MAX_CONTAINER_BYTES else []
    try:
        attributes = object.__getattribute__(value, "__dict__")
        return [attributes[name] for name in attributes.keys() & names]
    except Exception:  # A proxy's `__dict__` may raise anything.
        return gc.get_referents(value) if hasattr(type(value), "__slots__") else []
