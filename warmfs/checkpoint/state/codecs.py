"""Finds the `Codec` of any object that is not an array, a scalar or one of the manifest's own containers.

A manifest holds the name of such an object's class, but the name is only ever compared: with the fixed table
of `standard`, with what `register_type` was given, and with the classes in the user's template.
"""

import copy
import dataclasses
import enum
import functools
import inspect
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any, TypeVar

import numpy as np

from warmfs.checkpoint.arrays import Unsupported, library_of
from warmfs.checkpoint.errors import brief
from warmfs.checkpoint.state import standard
from warmfs.checkpoint.state.standard import Codec, refill
from warmfs.checkpoint.state.tree import MAPPINGS, SCALARS, is_array, is_namedtuple

T = TypeVar("T")

_NATIVE = frozenset([*SCALARS, list, tuple, *MAPPINGS.values()])
_BASES: dict[Any, Callable[[Any], Any]] = {  # Each gives a plain copy, whatever a subclass overrides.
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.__bytes__,
    set: set,
    frozenset: frozenset,
}

_registered: dict[type, tuple[str, Codec | None]] = {}
_registered_names: dict[str, type] = {}


def register_type(
    cls: type[T],
    to_state: Callable[[T], Any] | None = None,
    from_state: Callable[[Any], T] | None = None,
    *,
    name: str | None = None,
) -> type[T]:
    """Let objects of exactly this class be saved, and come back as such. Call it in every process.

    A dataclass, an enum, a named tuple or a subclass of a built-in container needs no functions, and this can
    then be its decorator. Such an object can be saved anyway, but needs this or a template to get its class
    back. With `into`, an object that has functions is replaced by a new one in whatever holds it.

    >>> class Meter:
    ...     def __init__(self, total, count):
    ...         self.total, self.count = total, count
    >>> _ = register_type(Meter, lambda meter: (meter.total, meter.count), lambda state: Meter(*state))

    Args:
        cls: The class, which is also returned.
        to_state: Turns an object into anything that can be saved.
        from_state: Makes an object of that. It is given whatever the checkpoint holds.
        name: What the checkpoint calls the class. The default is its module and name, so give the old one
            after you move or rename the class.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not {brief(cls)}")
    name = _full_name(cls) if name is None else name
    if not isinstance(name, str):
        raise TypeError(f"name is a str, not {type(name).__name__}")
    if cls in _NATIVE or _builtin_of(cls) or is_builtin(name):
        raise ValueError(f"{name!r} is built in, and cannot be registered")
    codec = None
    if callable(to_state) and callable(from_state):
        codec = Codec("state", to_state, lambda content, _: from_state(content))
    elif to_state or from_state or not _by_class(cls):
        raise TypeError(f"Registering {cls.__qualname__} needs two functions, to_state and from_state")
    _registered[cls], _registered_names[name] = (name, codec), cls
    return cls


def find(value: Any) -> tuple[str, Codec] | None:
    """The name to store, and the codec. An object that stands for its `state_dict` has no name."""
    if (cls := type(value)) in _NATIVE:
        return None
    name, codec = _registered.get(cls, (None, None))
    if name is None or codec is None:
        if isinstance(value, np.generic) or library_of(value):
            return None
        if isinstance(value, type):
            is_scalar = issubclass(value, np.generic) or isinstance(getattr(value, "dtype", None), np.dtype)
            return _builtin_of(np.generic) if is_scalar else None
        is_stateful = _has_state_dict(value, inspect.getattr_static)  # `__getattr__` may answer any name.
        if is_stateful and (hasattr(value, "load_state_dict") or not dataclasses.is_dataclass(value)):
            return "", _stateful(value)
        if found := _builtin_of(np.dtype if isinstance(value, np.dtype) else cls):
            return found
        codec = _nnx(value) or _jax_node(value)
        if not codec and name is None and is_namedtuple(value):
            return None
        codec = codec or _by_class(cls, value)
    if codec:
        return name or _full_name(cls), codec
    return ("", _stateful(value)) if _has_state_dict(value, getattr) else None  # A proxy, say.


def named(name: str, others: Callable[[], Mapping[str, type]]) -> tuple[type, Codec] | None:
    """The class that a manifest means, if it is built in, registered or one of the `others`."""
    if is_builtin(name):
        return (standard.TABLE.get(name)) or standard.of_torch()[name]
    if not (cls := _registered_names.get(name) or others().get(name)):
        return None
    codec = _registered.get(cls, ("", None))[1] or _by_class(cls)
    return (cls, codec) if codec else None


def is_builtin(name: str) -> bool:
    return name in standard.TABLE or name in standard.TORCH_NAMES


def needs_only_its_class(value: Any, codec: Codec, content: Any) -> bool:
    """Whether another like it can be made from its class and a content. A pytree may have static fields."""
    if dataclasses.is_dataclass(value) and codec.role == "fields":
        return len(content) == len(dataclasses.fields(value))
    return codec.role in ("value", "items", "counts") or (
        codec.role == "fields" and isinstance(value, Mapping)
    )


def check_nothing_is_lost(value: Any) -> None:
    """A subclass of a built-in type is saved as that type, which leaves no place for its attributes."""
    if isinstance(value, (dict, list, tuple, *_BASES)) and not isinstance(value, enum.Enum):
        if _registered.get(type(value), ("", None))[1] or dataclasses.is_dataclass(value):
            return
        keys = value if isinstance(value, dict) else ()
        lost = [name for name in getattr(value, "__dict__", ()) if name not in keys and name[:1] != "_"]
        if lost and not _jax_node(value) and not _torch_node(value):
            raise Unsupported(
                f"a {type(value).__qualname__} with the attributes {brief(lost)}; register_type"
            )


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _builtin_of(cls: type) -> tuple[str, Codec] | None:
    return _builtins_by_class("torch" in sys.modules).get(cls)


@functools.cache
def _builtins_by_class(with_torch: bool) -> dict[type, tuple[str, Codec]]:
    table = standard.TABLE | (standard.of_torch() if with_torch else {})
    return {cls: (name, codec) for name, (cls, codec) in table.items()}


def _class_of(model: Any) -> Any:
    return model if isinstance(model, type) else type(model)


# Objects with a state_dict.


def _has_state_dict(value: Any, get: Callable[[Any, str, None], Any]) -> bool:
    return callable(get(value, "state_dict", None))


def _stateful(value: Any) -> Codec:
    load = (lambda own, state: own.load_state_dict(state)) if hasattr(value, "load_state_dict") else None
    codec, torch = Codec("state", lambda own: own.state_dict(), None, load), sys.modules.get("torch")
    if torch and isinstance(value, torch.optim.Optimizer):
        return codec._replace(check=_check_groups, guide=_optimizer_guide)
    if torch and isinstance(value, torch.nn.Module):
        return codec._replace(role="weights", guide=_module_guide)
    if torch and isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return codec._replace(guide=_scheduler_guide)
    return codec


def _module_guide(module: Any, content: Any, stored: dict[Any, Any]) -> Any:
    """Only `load_state_dict` knows what a lazy parameter, an extra state or a placeholder can take."""
    is_lazy, guide = sys.modules["torch"].nn.parameter.is_lazy, copy.copy(content)
    for key, own in content.items():
        if key in stored and (
            is_lazy(own) or str(key).endswith("_extra_state") or _is_placeholder(module, key, stored[key])
        ):
            guide[key] = None
    return guide


def _is_placeholder(module: Any, key: str, stored: Any) -> bool:
    """A quantizer has one scale until it has seen its channels, and makes room for theirs as it loads."""
    if not (is_array(stored) and str(key).endswith(("scale", "zero_point"))):
        return False
    try:
        owner, own = module.get_submodule(key.rpartition(".")[0]), module.get_buffer(key)
    except AttributeError:
        return False
    return hasattr(owner, "calculate_qparams") and own.shape != stored.shape


def _scheduler_guide(scheduler: Any, content: Any, stored: dict[Any, Any]) -> Any:
    """Its state is all its attributes, and a later PyTorch has more private ones."""
    return {key: own for key, own in content.items() if key in stored or not str(key).startswith("_")}


def _optimizer_guide(optimizer: Any, content: Any, stored: dict[Any, Any]) -> Any:
    """Its state comes with its first step. What has the form of a parameter goes straight to that device."""
    guide: dict[Any, Any] = {key: None if key in stored else own for key, own in content.items()}
    if type(states := stored.get("state")) is dict and "state" in guide:
        parameters = dict(enumerate(each for group in optimizer.param_groups for each in group["params"]))
        guide["state"] = dict.fromkeys(states)
        for index, state in states.items():
            if type(state) is dict and index in parameters:
                guide["state"][index] = {
                    key: _if_alike(parameters[index], each) for key, each in state.items()
                }
    return guide


def _if_alike(parameter: Any, stored: Any) -> Any:
    """A scalar may be the count of steps, which belongs on the CPU."""
    is_alike = is_array(stored) and stored.shape and stored.shape == parameter.shape
    return parameter.detach() if is_alike and f"torch.{stored.dtype}" == str(parameter.dtype) else None


def _check_groups(optimizer: Any, stored: Any) -> None:
    """`load_state_dict` would find the first fault only after the model was filled, and never the second."""
    if not (isinstance(stored, dict) and isinstance(groups := stored.get("param_groups"), list)):
        return
    counts = [len(group.get("params", ())) if isinstance(group, dict) else 0 for group in groups]
    if counts != (own := [len(group["params"]) for group in optimizer.param_groups]):
        raise ValueError(f"has groups of {brief(own)} parameters, but groups of {brief(counts)} were saved")
    for saved, group in zip(groups, optimizer.param_groups, strict=True):
        missing = [key for key in optimizer.defaults if key in group and key not in saved]
        # A later PyTorch adds settings, and a scheduler adds rates and momenta, but neither removes any.
        if missing and any(key not in group and not key.endswith(("_lr", "_momentum")) for key in saved):
            raise ValueError(f"is not the kind of optimizer that was saved, which had no {brief(missing)}")


# Pytrees. A library that has not been imported has made no object.


def _nnx(value: Any) -> Codec | None:
    """Modules, optimizers and their `State`s are all stored as Flax's "pure dict" of their arrays."""
    nnx: Any = sys.modules.get("flax.nnx")
    if not isinstance(value, tuple(getattr(nnx, name, ()) for name in ("Pytree", "Object", "State"))):
        return None
    tree = sys.modules["jax"].tree

    def state_of(own: Any) -> Any:
        return own if isinstance(own, nnx.State) else nnx.state(own)

    def array_of(leaf: Any) -> Any:
        return _jax_children(leaf)[0][0][1] if isinstance(leaf, nnx.Variable) else leaf

    def new_state(content: Any, own: Any) -> Any:
        def new_leaf(path: Any, leaf: Any) -> Any:
            new = functools.reduce(lambda inner, key: inner[key], path, content)
            return tree.unflatten(_jax_children(leaf)[1], [new]) if isinstance(leaf, nnx.Variable) else new

        return nnx.map_state(new_leaf, state_of(own))

    def build(content: Any, own: Any) -> Any:
        state = new_state(content, own)
        return state if isinstance(own, nnx.State) else nnx.merge(nnx.graphdef(own), state)

    def fill(own: Any, content: Any) -> None:
        (type(own).update if isinstance(own, nnx.State) else nnx.update)(own, new_state(content, own))

    return Codec("weights", lambda own: nnx.to_pure_dict(state_of(own), array_of), build, fill)


def _jax_children(node: Any) -> Any:
    return sys.modules["jax"].tree_util.tree_flatten_with_path(node, lambda each: each is not node)


def _jax_node(value: Any) -> Codec | None:
    """Every named tuple is a node, but only one that was registered can have static fields."""
    if "jax" not in sys.modules or sys.modules["jax"].tree_util.all_leaves([value]):
        return None
    if is_namedtuple(value) and _jax_children(value)[1].node_data()[1] is None:
        return None
    return _pytree(_jax_children)


def _torch_node(value: Any) -> Codec | None:
    pytree = sys.modules.get("torch.utils._pytree")  # PyTorch has no other name for it.
    if not pytree or pytree.tree_is_leaf(value):
        return None

    def flatten(node: Any) -> Any:
        try:
            return pytree.tree_flatten_with_path(node, lambda each: each is not node)
        except ValueError:  # It was registered without keys.
            children, structure = pytree.tree_flatten(node, lambda each: each is not node)
            return [([None], child) for child in children], structure

    return _pytree(flatten)


def _pytree(flatten: Callable[[Any], Any]) -> Codec:
    """What is not a child, such as the `apply_fn` of a `TrainState`, can only come from a template."""

    def split(node: Any) -> Any:
        pairs = flatten(node)[0]
        keys = [getattr(key, "name", getattr(key, "key", index)) for index, ((key,), _) in enumerate(pairs)]
        children = [child for _, child in pairs]
        has_names = len(set(keys)) == len(keys) and (keys != list(range(len(keys))) or not keys)
        return dict(zip(keys, children, strict=True)) if has_names else children

    def build(content: Any, own: Any) -> Any:
        children = [content[key] for key in split(own)] if isinstance(content, dict) else content
        return flatten(own)[1].unflatten(children)

    return Codec("fields", split, build)


# Kinds of classes whose objects can be made from the class alone.


def _by_class(cls: type, value: Any = None) -> Codec | None:
    if issubclass(cls, enum.Enum):
        return Codec("value", lambda member: member.value, lambda content, model: _class_of(model)(content))
    if dataclasses.is_dataclass(cls) and not issubclass(cls, dict):
        is_frozen = cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
        return Codec("fields", _fields, _dataclass, None if is_frozen else _set_fields)
    if issubclass(cls, tuple) and hasattr(cls, "_make"):
        return Codec("fields", lambda own: own._asdict(), lambda content, model: _class_of(model)(**content))
    if codec := _torch_node(value):
        return codec
    if issubclass(cls, Mapping):
        role: Any = "counts" if issubclass(cls, Counter | defaultdict) else "items"
        return Codec(role, _items, _mapping, _set_items if issubclass(cls, MutableMapping) else None)
    if base := next((base for base in _BASES if issubclass(cls, base)), None):
        make = (lambda cls, content: cls(content)) if base is set else base.__new__
        return Codec("value", _BASES[base], lambda content, model: make(_class_of(model), content))
    if issubclass(cls, MutableSequence):
        return Codec("items", list, lambda content, model: _class_of(model)(content), refill)
    if issubclass(cls, tuple):
        return Codec("items", tuple, lambda content, model: tuple.__new__(_class_of(model), content))
    return None


def _fields(own: Any) -> dict[str, Any]:
    return {each.name: getattr(own, each.name) for each in dataclasses.fields(own) if hasattr(own, each.name)}


def _set_fields(own: Any, content: dict[str, Any]) -> Any:
    for name, value in content.items():
        object.__setattr__(own, name, value)
    return own


def _dataclass(content: dict[str, Any], model: Any) -> Any:
    """The fields are set last, since `__post_init__` has already had its way with them."""
    if not isinstance(model, type):
        return _set_fields(copy.copy(model), content)
    later = {each.name for each in dataclasses.fields(model) if not each.init}
    try:
        made = model(**{name: content[name] for name in content if name not in later})
    except TypeError:  # Its constructor takes other arguments, such as an `InitVar`.
        if content.keys() != {each.name for each in dataclasses.fields(model)}:
            raise
        made = object.__new__(model)
    return _set_fields(made, content)


def _items(own: Any) -> Any:
    items: Any = (OrderedDict if isinstance(own, OrderedDict) else dict)(own.items())
    if isinstance(own, OrderedDict) and "_metadata" in vars(own):
        items._metadata = vars(own)["_metadata"]
    return items


def _set_items(own: Any, content: Mapping[Any, Any]) -> Any:
    for key in [key for key in own if key not in content]:
        del own[key]
    for key, value in content.items():
        own[key] = value
    return own


def _mapping(content: Any, model: Any) -> Any:
    """A copy needs no constructor, but would keep stale values where attributes mirror the items."""
    if isinstance(model, dict) and getattr(model, "__dict__", {}).keys().isdisjoint(model):
        return _set_items(copy.copy(model), content)
    return _class_of(model)(content)
