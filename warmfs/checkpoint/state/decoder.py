"""The walk that rebuilds a stored tree beside a template. It refuses a misfit, and changes nothing.

Each place gives a deferred value, which can be made once the tensors have been fetched. What is to change in
`into` is listed as assignments, for the very end.
"""

import copy
import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from warmfs.checkpoint.arrays import Unsupported, library_of
from warmfs.checkpoint.arrays import numpy as numpy_adapter
from warmfs.checkpoint.errors import Malformed, brief
from warmfs.checkpoint.state import codecs, limits
from warmfs.checkpoint.state.destinations import Deferred, Destinations
from warmfs.checkpoint.state.encoder import Path, path_text
from warmfs.checkpoint.state.standard import Codec, refill
from warmfs.checkpoint.state.template import Mode, Place, Template
from warmfs.checkpoint.state.tree import (
    SCALARS,
    BytesRef,
    NamedItems,
    NumpyScalar,
    Typed,
    children_of,
    content_of,
    is_array,
    is_bulk,
    is_container,
    is_namedtuple,
)

_BAD_CONTENT = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    Unsupported,
)


class Part(NamedTuple):
    get: Deferred
    is_in_place: bool = False  # If not, its holder in `into` has to be given the value.


class Decoder:
    def __init__(self, template: Template, arrays: Destinations) -> None:
        self.assignments: list[Callable[[], object]] = []  # Inner places come first.
        self._template = template
        self._arrays = arrays

    def resolve_keys(self, stored: Any, path: Path = ()) -> None:
        """Make the objects that the tree's keys stand for, and put them in, so that keys can be compared."""
        if isinstance(stored, Typed):
            self.resolve_keys(stored.content, path)
        elif is_container(stored) and not is_bulk(stored):
            if isinstance(stored, dict) and not SCALARS.issuperset(map(type, stored)):
                keys = self._as_saved(list(stored), Place(path, None, Mode.NEW))()
                items = dict(zip(_as_keys(keys, path), stored.values(), strict=True))
                refill(stored, items)
            for key, child in (children_of(stored) or {}).items():
                if type(child) not in SCALARS:
                    self.resolve_keys(child, (*path, key))

    def decode(self, stored: Any, own: Any, at: Place) -> Part:
        """`own` is the same place in the template, or None."""
        is_by_fields = isinstance(stored, NamedItems) and is_namedtuple(own)  # Even if it is registered now.
        name, codec = (None if is_by_fields else codecs.find(own)) or ("", None)
        if codec and codec.role != "value":
            if not name or is_container(stored) or (isinstance(stored, Typed) and not stored.is_opaque):
                return self._object(
                    stored.content if name and type(stored) is Typed else stored, own, codec, at
                )
        elif not codec and is_container(own) and is_container(stored):
            if not self._template.is_one_value(stored, own, at):
                return self._container(stored, own, at, None)
        elif is_array(stored) and (library := library_of(own)):
            if at.mode is not Mode.IN_PLACE:
                return Part(self._arrays.like(stored, own, at.path))
            if library == "jax":
                raise self._template.immutable(at.path, "JAX's arrays cannot be changed")
            self._arrays.fill(stored, own, at.path)
            return Part(lambda: own, is_in_place=True)
        return self._replacement(stored, own, name, codec, at)

    def _replacement(self, stored: Any, own: Any, name: str, codec: Codec | None, at: Place) -> Part:
        """What was saved takes the place of `own`."""
        template = self._template
        if is_container(stored) or is_array(stored):
            template.check_known(own, at.path)
        # `eval_shape` makes an array of the step of a `TrainState`, which may have been saved as a number.
        is_number = library_of(own) == "jax" and not own.shape and isinstance(stored, numbers.Number)
        if not is_number and (found := template.find_array(own, at.path)) is not None:
            raise KeyError(f"No array was saved for {template.name(found)}")
        if (
            codec
            and codec.role == "value"
            and isinstance(stored, Typed)
            and _is_same_class(stored.name, name)
        ):
            content, value = self._typed(stored, (own, codec), at)
            if at.mode is Mode.IN_PLACE and (fill := codec.fill):
                self._check(codec, own, stored.content, at)
                self.assignments.append(lambda: fill(own, content()))
                return Part(lambda: (value(), own)[1], is_in_place=True)  # Making it proves the content.
        else:
            value = self._as_saved(stored, at)
        if not (
            own is stored is None or (type(own) is tuple and own == stored == ())
        ):  # Else nothing changes.
            template.check_replaceable(at)
        return Part(value)

    def _object(self, stored: Any, own: Any, codec: Codec, at: Place) -> Part:
        """The content of `own` meets what was saved, and then goes into `own` or into a new one like it."""
        template = self._template
        template.check_loadable(own, codec, at.path)
        content = template.content(own, codec)
        if is_loaded := codec.role in ("state", "weights"):
            is_in_place, mode = template.is_in_place and codec.fill is not None, Mode.LOADING
        else:
            is_in_place = at.mode is Mode.IN_PLACE and (codec.fill is not None or self._must_stay(own, at))
            mode = Mode.NEW if at.mode is Mode.IN_PLACE and not is_in_place else at.mode
        if not is_in_place:
            template.check_replaceable(at)
        self._check(codec, own, stored, at)
        if codec.guide and at.selection is None and isinstance(content, dict) and isinstance(stored, dict):
            content = codec.guide(own, content, stored)
        inner = Place(at.path, at.selection, mode)
        if is_container(content) and not codecs.find(content):
            if not is_container(stored):
                raise KeyError(f"No state was saved for {template.name(at.path)}")
            part = self._container(stored, content, inner, codec)
        else:
            part = self.decode(stored, content, inner)
        if not is_in_place:
            extra = [None] if codec.extra else []
            return Part(lambda: _made(codec, [part.get(), own, *extra], template.name(at.path)))
        new = functools.cache(part.get)
        if fill := codec.fill:
            self.assignments.append(lambda: fill(own, new() if is_loaded else content))
        return Part(lambda: (new(), own)[1], is_in_place=True)

    def _must_stay(self, own: Any, at: Place) -> bool:
        """Whether something immutable is kept in `into`. One without arrays is a value like any other."""
        return not at.is_replaceable or self._template.holds_arrays(own, at)

    def _is_replaced(self, own: Any, at: Place) -> bool:
        """What `np.random.get_state` gives is one value, whose array is only a copy."""
        if type(own) is tuple and len(own) == 5 and type(own[0]) is str and own[0] == "MT19937":
            return at.is_replaceable
        return is_namedtuple(own) and not self._must_stay(own, at)

    def _check(self, codec: Codec, own: Any, stored: Any, at: Place) -> None:
        try:
            if codec.check and at.selection is None:
                codec.check(own, stored)
        except ValueError as reason:
            raise ValueError(f"{self._template.name(at.path)} {reason}") from None

    def _container(self, saved: Any, own: Any, at: Place, codec: Codec | None) -> Part:
        """`own` is a built-in container, which may be the content that `codec` gave."""
        template, stored, role = self._template, content_of(saved), codec.role if codec else None
        if at.mode is Mode.IN_PLACE and not codec and self._is_replaced(own, at):
            at = at._replace(mode=Mode.NEW)
        is_in_place = at.mode is Mode.IN_PLACE
        is_mutable = not is_in_place or (isinstance(own, dict | list) and not (codec and not codec.fill))
        if is_mutable and template.takes_whole(stored, own, at, role):
            is_bare = is_in_place or role not in (None, "state")
            whole = functools.cache(self._as_saved(stored if is_bare else saved, at))
            if is_in_place:
                self.assignments.append(lambda: refill(own, whole()))
            return Part(whole, is_in_place)

        children, own_children = children_of(stored) or {}, template.aligned(stored, own, at.path)
        is_open = is_mutable and template.takes_more(stored, own, at, role)
        template.check_keys(children, own_children, at, is_open)
        values = {  # The result of `into` also has what found no place.
            key: child
            for key, child in children.items()
            if (at.selection is None or key in at.selection)
            and (key in own_children or is_open or is_in_place)
        }
        parts = {}
        for key, child in values.items():
            if not (type(child) in SCALARS and type(own_children.get(key)) in SCALARS and is_mutable):
                inner = at.inner(key, is_replaceable=is_mutable or key not in own_children)
                parts[key] = self._child(child, own_children.get(key), inner, codec)
        metadata = self._metadata(stored)

        def finish() -> Any:
            values.update((key, part.get()) for key, part in parts.items())
            if is_in_place:
                return metadata(_in_saved_class(stored, values, own, own_children))
            keeps_others = at.selection is None or at.mode is Mode.LOADING or codec is not None
            return metadata(_in_own_class(own, own_children, values, keeps_others=keeps_others))

        if is_in_place and is_mutable:
            keys = [key for key in values if key in own_children or is_open]
            keys = [key for key in keys if not (key in parts and parts[key].is_in_place)]
            self.assignments.append(functools.partial(_update, own, own_children, keys, values))
        return Part(finish, is_in_place)

    def _child(self, stored: Any, own: Any, at: Place, codec: Codec | None) -> Part:
        if at.mode is Mode.LOADING and (library := library_of(own)):
            are_weights = codec is not None and codec.role == "weights"
            if 0 in own.shape or not (are_weights or is_array(stored)):  # Such as a buffer that grows.
                own = own if is_array(stored) and stored.shape == tuple(own.shape) else None
            elif are_weights and self._template.is_in_place and library != "jax":
                at = at._replace(mode=Mode.IN_PLACE)
        return self.decode(stored, own, at)

    def _as_saved(self, stored: Any, at: Place) -> Deferred:
        """With no template to follow."""
        if type(stored) in SCALARS or (at.selection is None and is_bulk(stored)):
            return lambda: stored
        if is_array(stored):
            return self._arrays.new(stored, at.path)
        if isinstance(stored, BytesRef):
            return self._arrays.new_bytes(stored, at.path)
        if isinstance(stored, NumpyScalar):
            scalar = numpy_adapter.to_scalar(stored)
            return lambda: scalar
        if isinstance(stored, Typed):
            return self._typed(stored, codecs.named(stored.name, lambda: self._template.classes), at)[1]
        values = dict(children_of(stored) or {})
        if at.selection is not None:
            values = {key: child for key, child in values.items() if key in at.selection}
        parts = {}
        for key, child in values.items():
            if type(child) not in SCALARS:
                parts[key] = self._as_saved(child, at.inner(key))
                if _is_simple(child):  # Deferring it would take far more memory than it does.
                    values[key] = parts.pop(key)()
        metadata = self._metadata(stored)

        def finish() -> Any:
            values.update((key, part()) for key, part in parts.items())
            return metadata(_in_saved_class(stored, values, None, {}))

        return finish

    def _typed(self, stored: Typed, known: tuple[Any, Codec] | None, at: Place) -> tuple[Deferred, Deferred]:
        """The content and the object. `known` has its class or an example; without that it stays content."""
        plain = self._as_saved(stored.content, at)
        is_builtin = codecs.is_builtin(stored.name)
        if not known or (at.selection is not None and not is_builtin):
            return plain, plain
        model, codec = known
        is_set = stored.name in ("set", "frozenset") and isinstance(stored.content, list)
        content = functools.cache((lambda: _as_keys(plain(), at.path)) if is_set else plain)

        def value() -> Any:
            arguments = [content(), model, *([stored.extra] if codec.extra else [])]
            if not is_builtin:
                return _made(codec, arguments, path_text(at.path))
            try:
                return _made(codec, arguments, "")
            except _BAD_CONTENT:
                raise Malformed(f"{brief(arguments[0])} is not a {stored.name}") from None

        return content, value

    def _metadata(self, stored: Any) -> Callable[[Any], Any]:
        """Gives a result the versions that PyTorch hangs on a `state_dict`."""
        if not hasattr(stored, "_metadata"):
            return lambda result: result
        metadata = self._as_saved(stored._metadata, Place((), None, Mode.NEW))

        def attach(result: Any) -> Any:
            if hasattr(result, "__dict__"):
                result._metadata = metadata()
            return result

        return attach


def _made(codec: Codec, arguments: list[Any], name: str) -> Any:
    assert codec.build
    try:
        return codec.build(*arguments)
    except Exception as error:
        if name:
            error.add_note(f"{name} could not be made of what was saved.")
        raise


def _is_simple(stored: Any) -> bool:
    """Whether it is a built-in object, such as a path or a set, that waits for no tensor."""
    if type(stored) is not Typed or not codecs.is_builtin(stored.name):
        return False
    return type(stored.content) in SCALARS or is_bulk(stored.content, least=0)


def _is_same_class(stored: str, own: str) -> bool:
    """A class of the user's may have moved to another module, such as from `__main__`."""
    if codecs.is_builtin(stored) or codecs.is_builtin(own):
        return stored == own
    return stored.rpartition(".")[2] == own.rpartition(".")[2]


def _as_keys(values: list[Any], path: Path) -> list[Any]:
    """Keys or members whose classes are unknown come as tuples, and must still differ."""
    keys = values if SCALARS.issuperset(map(type, values)) else list(map(_hashable, values))
    try:
        limits.check_hashes(keys)
        is_distinct = len(set(keys)) == len(keys)
    except TypeError:
        is_distinct = False
    if not is_distinct:
        advice = "give their classes to register_type, or have them in the template"
        raise TypeError(f"The keys or members of {path_text(path)} cannot be told apart; {advice}")
    return keys


def _hashable(value: Any) -> Any:
    if type(value) in (dict, list, tuple):
        return tuple(map(_hashable, value.values() if isinstance(value, dict) else value))
    return value


def _in_saved_class(stored: Any, values: dict[Any, Any], own: Any, own_children: Mapping[Any, Any]) -> Any:
    if isinstance(stored, dict):
        return type(stored)(values)
    # An item that was not asked for keeps its place, as what the template has there or as None.
    if is_namedtuple(own):
        return own._make(values.get(key, child) for key, child in own_children.items())
    keys = stored.items if isinstance(stored, NamedItems) else range(len(stored))
    items = [values.get(key, own_children.get(key)) for key in keys]
    return items if isinstance(stored, list) else tuple(items)


def _in_own_class(
    own: Any, children: Mapping[Any, Any], values: dict[Any, Any], *, keeps_others: bool
) -> Any:
    if not isinstance(own, dict):
        items = [values.get(key, child) for key, child in children.items()]
        return own._make(items) if is_namedtuple(own) else type(own)(items)
    merged = {key: child for key, child in children.items() if keeps_others or key in values} | values
    if type(own) is dict:  # JAX sorts the keys of what it makes, such as the result of `eval_shape`.
        return values | merged
    refill(result := copy.copy(own), merged)
    return result


def _update(own: Any, own_children: Mapping[Any, Any], keys: list[Any], values: dict[Any, Any]) -> None:
    if isinstance(own, dict):
        for key in keys:
            own[key] = values[key]
    else:
        updated = {**own_children, **{key: values[key] for key in keys}}
        own[:] = updated.values()
