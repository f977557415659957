"""Rebuilding a state from a step, in new arrays or in the user's own.

A restore first walks the stored tree beside the template. That chooses the memory for each tensor, and gives
a deferred result. The tensors are then fetched, and only then is the result made and `into` changed.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

from warmfs.checkpoint import state
from warmfs.checkpoint.arrays import (
    Body,
    FlatBody,
    Index,
    Unsupported,
    adapter_for,
    library_of,
    library_of_device,
)
from warmfs.checkpoint.arrays import numpy as numpy_adapter
from warmfs.checkpoint.errors import Malformed, brief, parsing
from warmfs.checkpoint.fetch import copy_body, read_tensors
from warmfs.checkpoint.manifest import BYTE, Tensor
from warmfs.checkpoint.run import Run, Step
from warmfs.checkpoint.state import Path, Selection, Template, children_of, is_namedtuple
from warmfs.checkpoint.tree import ArrayRef, BytesRef, ChunkedRef, NumpyScalar
from warmfs.options import MIB
from warmfs.runtime.buffers import BytesBuilder, allocate

Deferred = Callable[[], Any]  # Gives a value, once the tensors have been fetched.

_MAX_STAGED_BYTES = 256 * MIB
_SHARE_OF_FREE_GPU = 0.75  # The rest is for temporaries, and for libraries with allocators of their own.
_FILLING_THREADS = 4


def restore(run: Run, step: Step, only: list[Any] | None, template: Template, device: Any = None) -> Any:
    """The user's own arrays are written only when every byte has proved sound.

    Those that fit wait meanwhile, on their GPU or in host memory. The others are read twice.
    """
    with parsing(run.client.url(step.folder), f"Step {step.number}"):
        expected = template.tree if template.is_strict else None
        selection = state.select(step.manifest.state, only, f"Step {step.number}", expected)
        template.check(step.manifest.state, selection)
        decoder = _Decoder(template, device)
        finish = decoder.decode(step.manifest.state, selection, template.tree, ())
        decoder.arrays.check_device()
    bodies, own = decoder.arrays.new_bodies, decoder.arrays.own_bodies()
    staged = _waiting_places(own)
    for name in own:
        bodies[name] += [staged[name]] if name in staged else []  # With no body, a tensor is only checked.
    read_tensors(run, step, bodies, with_headers=only is None)
    result = finish()
    try:
        read_tensors(run, step, {name: own[name] for name in own if name not in staged})
    except BaseException as error:
        error.add_note("The step was sound, but into is only partly filled; restore it again.")
        raise

    run.client.workers.map(lambda name: copy_body(staged[name], own[name]), [*staged], _FILLING_THREADS)
    for assign in decoder.assignments:
        assign()
    return result


def _waiting_places(own: Mapping[str, list[Body]]) -> dict[str, Body]:
    places, rooms = {}, dict[Any, float]({None: _MAX_STAGED_BYTES})  # By GPU.
    for name, (body, *_) in own.items():
        if (gpu := body.gpu) and gpu not in rooms:
            rooms[gpu] = gpu.free_bytes() * _SHARE_OF_FREE_GPU
        if gpu and body.size <= rooms[gpu]:
            try:
                _, places[name] = adapter_for("torch").allocate("uint8", (body.size,), gpu.device)
                rooms[gpu] -= body.size
            except RuntimeError:  # The process may have a lower limit than the device.
                rooms[gpu] = 0
        if name not in places and body.size <= rooms[None]:
            places[name] = FlatBody(allocate(body.size, huge_pages=True))
            rooms[None] -= body.size
    return places


class _Decoder:
    """Rebuilds the containers and plain values. It changes nothing of the user's."""

    def __init__(self, template: Template, device: Any) -> None:
        self.arrays = _Destinations(template, device)
        self.assignments: list[Callable[[], None]] = []  # These update the dicts and lists of `into`.
        self._template = template

    def decode(self, stored: Any, selection: Selection, own: Any, path: Path) -> Deferred:
        """`own` is the same place in the template, or None."""
        if children_of(stored) is not None:
            return self._container(stored, selection, own, path)
        if state.is_array(stored):
            return self.arrays.for_array(stored, own, path)
        if isinstance(stored, BytesRef):
            return self.arrays.for_bytes(stored)
        scalar = numpy_adapter.to_scalar(stored) if isinstance(stored, NumpyScalar) else stored
        return lambda: scalar

    def _container(self, stored: Any, selection: Selection, own: Any, path: Path) -> Deferred:
        template, is_kept = self._template, state.is_paired(stored, own)
        is_whole = not is_kept or state.takes_whole(stored, selection, own)
        is_like = not (is_whole or template.is_in_place)
        has_others = selection is not None and children_of(own) is not None
        own_children = template.aligned(stored, own, path) if has_others or not is_whole else {}
        is_open = is_whole or state.takes_more(stored, own, path)
        parts = {
            key: self.decode(child, selection and selection[key], own_children.get(key), (*path, key))
            for key, child in (children_of(stored) or {}).items()
            if (selection is None or key in selection) and (key in own_children or is_open or not is_like)
        }
        metadata = self.decode(stored._metadata, None, None, ()) if hasattr(stored, "_metadata") else None
        values: dict[Any, Any] = {}

        def finish() -> Any:
            values.update((key, part()) for key, part in parts.items())
            if is_like:
                result = _like(own, own_children, values, keeps_others=selection is None)
            else:
                result = _as_saved(stored, values, own, own_children)
            if metadata and hasattr(result, "__dict__"):
                result._metadata = metadata()
            return result

        if template.is_in_place and is_kept:
            if is_whole:
                self.assignments.append(functools.partial(_refill, own, stored, values))
            else:
                children = children_of(stored) or {}
                keys = [key for key in parts if key in own_children or is_open]
                keys = [key for key in keys if not _is_filled(children[key], own_children.get(key))]
                self.assignments.append(functools.partial(_update, own, own_children, keys, values))
        return finish


class _Destinations:
    """Chooses where each stored array goes: into one of the user's own, or into a new one."""

    def __init__(self, template: Template, device: Any) -> None:
        self.new_bodies = defaultdict[str, list[Body]](list)  # By the name of the tensor that fills them.
        self._template = template
        self._device = device  # As the user named it.
        self._devices: dict[str, Any] = {}  # The same, by library.
        self._own: dict[Hashable, list[tuple[str, Body]]] = {}  # By the identity of the array.
        self._allocated: dict[Hashable, Any] = {}
        self._finished: dict[Hashable, Any] = {}

    def own_bodies(self) -> dict[str, list[Body]]:
        """Like `new_bodies`, for the arrays of `into`."""
        found = defaultdict[str, list[Body]](list)
        for pairs in self._own.values():
            for name, body in pairs:
                found[name].append(body)
        return found

    def for_bytes(self, stored: BytesRef) -> Deferred:
        builder = BytesBuilder(stored.tensor.size)
        self.new_bodies[stored.tensor.name].append(FlatBody(builder.view))
        return builder.finish

    def for_array(self, stored: ArrayRef | ChunkedRef, own: Any, path: Path) -> Deferred:
        """`own` is what the template holds in this place, which need not be an array."""
        place = self._template.place(path) if (library := library_of(own)) else ""
        if library and self._template.is_in_place:
            self._into_own(stored, own, library, place)
            return lambda: own
        if library:
            return self._like(stored, own, library, place)
        return self._new(stored)

    def _new(self, stored: ArrayRef | ChunkedRef) -> Deferred:
        sample = _sample(stored)
        filled = self._allocate(stored, sample.library)

        def finish() -> Any:
            if (key := (id(filled), sample)) not in self._finished:
                self._finished[key] = adapter_for(sample.library).finish(filled, sample)
            return self._finished[key]

        return finish

    def _allocate(self, stored: ArrayRef | ChunkedRef, library: str, like: Any = None) -> Any:
        """Tied arrays get one memory on each device."""
        adapter, device = adapter_for(library), self._device_for(library)
        if device is None and like is not None:
            device = adapter.device_of(like)
        names = tuple(each.tensor.name for each in _chunks_of(stored).values())
        if (key := (names, stored.dtype, stored.shape, library, device)) not in self._allocated:
            filled, body = adapter.allocate(stored.dtype, stored.shape, device)
            self._allocated[key] = filled
            if isinstance(stored, ArrayRef):
                self.new_bodies[stored.tensor.name].append(_checked(stored, body))
            else:
                for name, window in _windows(stored, filled, library):
                    self.new_bodies[name].append(window)
        return self._allocated[key]

    def _device_for(self, library: str) -> Any:
        """A device is not for NumPy's arrays, nor one library's for the other's."""
        if library not in self._devices:
            is_meant = library != "numpy" and library_of_device(self._device) in (None, library)
            self._devices[library] = adapter_for(library).parse_device(self._device) if is_meant else None
        return self._devices[library]

    def check_device(self) -> None:
        """Raise if the device is for none of the arrays."""
        if not self._template.is_in_place and all(each is None for each in self._devices.values()):
            for library in self._devices:
                adapter_for(library).parse_device(self._device)

    def _into_own(self, stored: ArrayRef | ChunkedRef, own: Any, library: str, place: str) -> None:
        try:
            array = adapter_for(library).describe(own)
        except Unsupported as reason:
            raise TypeError(f"Cannot fill {place}: it is {reason}") from None
        _check_form(stored, (array.dtype, array.shape), place)
        if not array.is_writable:
            raise ValueError(f"Cannot fill {place}: it is read-only, or repeats its elements")
        if isinstance(stored, ArrayRef):
            pairs = [(stored.tensor.name, _checked(stored, array.body))]
        else:
            pairs = _windows(stored, own, library)
        # Of two tensors for one memory the later wins, as in `load_state_dict`.
        self._own[library, array.identity] = pairs

    def _like(self, stored: ArrayRef | ChunkedRef, own: Any, library: str, place: str) -> Deferred:
        adapter: Any = adapter_for(library)
        try:
            _check_form(stored, adapter.dtype_and_shape(own), place)
        except Unsupported as reason:
            raise TypeError(f"Cannot make an array like {place}: it is {reason}") from None
        if library == "jax" and _sample(stored).key_kind != adapter.key_kind(own):
            raise ValueError(f"{place} and what was saved are not random keys of one kind")
        filled = self._allocate(stored, library, own)
        if library == "torch":
            return lambda: adapter.finish_like(filled, own)
        return lambda: adapter.finish(filled, _sample(stored))


def _chunks_of(stored: ArrayRef | ChunkedRef) -> Mapping[Index, ArrayRef]:
    return stored.chunks if isinstance(stored, ChunkedRef) else {(0,) * len(stored.shape): stored}


def _sample(stored: ArrayRef | ChunkedRef) -> ArrayRef:
    """What tells the library and the details. An empty tensor of DCP's may have no chunk."""
    return next(iter(_chunks_of(stored).values()), ArrayRef(Tensor("", BYTE, (0,)), "torch"))


def _windows(stored: ChunkedRef, whole: Any, library: str) -> list[tuple[str, Body]]:
    window = adapter_for(library).window
    return [
        (chunk.tensor.name, _checked(chunk, window(whole, chunk, tuple(-at for at in offsets))))
        for offsets, chunk in stored.chunks.items()
    ]


def _checked(stored: ArrayRef, body: Body) -> Body:
    if body.size != stored.tensor.size:
        raise Malformed(
            f"the bytes of {brief(stored.tensor.name)} do not fit its type, {brief(stored.dtype)}"
        )
    return body


def _check_form(stored: ArrayRef | ChunkedRef, form: tuple[str, Index], place: str) -> None:
    if form != (stored.dtype, stored.shape):
        saved = f"{brief(stored.dtype)} {list(stored.shape)}"
        raise ValueError(f"{place} is {form[0]!r} {list(form[1])}, but {saved} was saved")


def _is_filled(stored: Any, own: Any) -> bool:
    return bool(library_of(own)) or state.is_paired(stored, own)


def _as_saved(stored: Any, values: dict[Any, Any], own: Any, own_children: Mapping[Any, Any]) -> Any:
    """A container of the class that was saved."""
    if isinstance(stored, dict):
        return type(stored)(values)
    # An item that was not asked for keeps its place, as what the template has there or as None.
    if is_namedtuple(own):
        return own._make(values.get(key, child) for key, child in own_children.items())
    items = [values.get(key, own_children.get(key)) for key in children_of(stored) or ()]
    return items if isinstance(stored, list) else tuple(items)


def _like(own: Any, own_children: Mapping[Any, Any], values: dict[Any, Any], *, keeps_others: bool) -> Any:
    """A container of the class of `own`."""
    kind: Any = type(own)
    if not isinstance(own, Mapping):
        items = [values.get(key, child) for key, child in own_children.items()]
        return own._make(items) if is_namedtuple(own) else kind(items)
    merged = {key: child for key, child in own_children.items() if keeps_others or key in values} | values
    if kind is dict:  # JAX sorts the keys of what it makes, such as the result of `eval_shape`.
        return values | merged
    if not isinstance(own, dict):
        return kind(merged)
    (result := copy.copy(own)).clear()  # Thus a defaultdict keeps its factory.
    result.update(merged)
    return result


def _refill(own: Any, stored: Any, values: dict[Any, Any]) -> None:
    if isinstance(own, list):
        own[:] = [values.get(key) for key in children_of(stored) or ()]
    else:
        own.clear()
        own.update(values)


def _update(own: Any, own_children: Mapping[Any, Any], keys: list[Any], values: dict[Any, Any]) -> None:
    if isinstance(own, MutableMapping):
        for key in keys:
            own[key] = values[key]
    elif isinstance(own, list):
        updated = {**own_children, **{key: values[key] for key in keys}}
        own[:] = updated.values()
