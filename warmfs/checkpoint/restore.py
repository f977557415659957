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
from warmfs.checkpoint.arrays import Body, FlatBody, Index, Unsupported, adapter_for, library_of
from warmfs.checkpoint.arrays import numpy as numpy_adapter
from warmfs.checkpoint.errors import Malformed, brief, parsing
from warmfs.checkpoint.fetch import read_tensors
from warmfs.checkpoint.run import Run, Step
from warmfs.checkpoint.state import Path, Selection, Template, children_of, is_namedtuple
from warmfs.checkpoint.tree import ArrayRef, BytesRef, ChunkedRef, NumpyScalar
from warmfs.options import MIB
from warmfs.runtime.buffers import BytesBuilder, allocate

Deferred = Callable[[], Any]  # Gives a value, once the tensors have been fetched.

_MAX_STAGED_BYTES = 256 * MIB
_FILLING_THREADS = 4


def restore(run: Run, step: Step, only: list[Any] | None, template: Template) -> Any:
    """The user's own arrays are written only when every byte has proved sound.

    Those that fit wait in memory meanwhile. The others are read twice, so that no second state is needed.
    """
    with parsing(run.client.url(step.folder), f"Step {step.number}"):
        expected = template.tree if template.is_strict else None
        selection = state.select(step.manifest.state, only, f"Step {step.number}", expected)
        template.check(step.manifest.state, selection)
        decoder = _Decoder(template)
        finish = decoder.decode(step.manifest.state, selection, template.tree, ())
    bodies, own = decoder.arrays.new_bodies, decoder.arrays.own_bodies()
    staged, room = {}, _MAX_STAGED_BYTES
    for name in own:
        bodies.setdefault(name, [])  # With no body, a tensor is only checked.
        if (size := step.manifest.tensors[name].size) <= room:
            staged[name], room = allocate(size, huge_pages=True), room - size
            bodies[name].append(FlatBody(staged[name]))
    read_tensors(run, step, bodies, with_headers=only is None)
    result = finish()
    try:
        read_tensors(run, step, {name: own[name] for name in own if name not in staged})
    except BaseException as error:
        error.add_note("The step was sound, but into is only partly filled; restore it again.")
        raise

    def fill(name: str) -> None:
        for body in own[name]:
            body.write(0, staged[name])

    run.client.workers.map(fill, [name for name in staged if staged[name]], most=_FILLING_THREADS)
    for assign in decoder.assignments:
        assign()
    return result


class _Decoder:
    """Rebuilds the containers and plain values. It changes nothing of the user's."""

    def __init__(self, template: Template) -> None:
        self.arrays = _Destinations(template)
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

    def __init__(self, template: Template) -> None:
        self.new_bodies = defaultdict[str, list[Body]](list)  # By the name of the tensor that fills them.
        self._template = template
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
        if isinstance(stored, ChunkedRef):
            whole = self._assemble(stored)
            return lambda: whole
        return self._new(stored)

    def _new(self, stored: ArrayRef) -> Deferred:
        filled = self._allocate(stored, stored.library)

        def finish() -> Any:
            if stored not in self._finished:
                self._finished[stored] = adapter_for(stored.library).finish(filled, stored)
            return self._finished[stored]

        return finish

    def _assemble(self, stored: ChunkedRef) -> Any:
        whole, _ = adapter_for("torch").allocate(stored.dtype, stored.shape)
        for name, body in _chunks_into(stored, whole):
            self.new_bodies[name].append(body)
        return whole

    def _allocate(self, stored: ArrayRef, library: str) -> Any:
        """Tied arrays get one memory."""
        key = stored.tensor.name, stored.dtype, library
        if key not in self._allocated:
            self._allocated[key], body = adapter_for(library).allocate(stored.dtype, stored.shape)
            self.new_bodies[stored.tensor.name].append(_checked(stored, body))
        return self._allocated[key]

    def _into_own(self, stored: ArrayRef | ChunkedRef, own: Any, library: str, place: str) -> None:
        try:
            array = adapter_for(library).describe(own)
        except Unsupported as reason:
            raise TypeError(f"Cannot fill {place}: it is {reason}") from None
        _check_form(stored, (array.dtype, array.shape), library, place)
        if not array.is_writable:
            raise ValueError(f"Cannot fill {place}: it is read-only, or repeats its elements")
        if isinstance(stored, ArrayRef):
            pairs = [(stored.tensor.name, _checked(stored, array.body))]
        else:
            pairs = _chunks_into(stored, own)
        # Of two tensors for one memory the later wins, as in `load_state_dict`.
        self._own[library, array.identity] = pairs

    def _like(self, stored: ArrayRef | ChunkedRef, own: Any, library: str, place: str) -> Deferred:
        adapter: Any = adapter_for(library)
        try:
            _check_form(stored, adapter.dtype_and_shape(own), library, place)
        except Unsupported as reason:
            raise TypeError(f"Cannot make an array like {place}: it is {reason}") from None
        if isinstance(stored, ChunkedRef):
            whole = self._assemble(stored)
            return lambda: adapter.finish_like(whole, own)
        if library == "jax" and stored.key_kind != adapter.key_kind(own):
            raise ValueError(f"{place} and what was saved are not random keys of one kind")
        filled = self._allocate(stored, library)
        if library == "numpy":
            return lambda: filled
        if library == "jax":
            return lambda: adapter.finish(filled, stored, like=own)

        def finish() -> Any:
            if (key := (stored.tensor.name, own.device)) not in self._finished:  # Tied on a device too.
                self._finished[key] = adapter.finish_like(filled, own)
            return adapter.finish_like(self._finished[key], own)

        return finish


def _chunks_into(stored: ChunkedRef, whole: Any) -> list[tuple[str, Body]]:
    from warmfs.checkpoint.arrays.torch import window

    pairs = []
    for offsets, chunk in stored.chunks.items():
        slices = tuple(slice(at, at + size) for at, size in zip(offsets, chunk.shape, strict=True))
        body = window(whole.detach()[slices], chunk, (0,) * len(offsets))
        pairs.append((chunk.tensor.name, _checked(chunk, body)))
    return pairs


def _checked(stored: ArrayRef, body: Body) -> Body:
    if body.size != stored.tensor.size:
        raise Malformed(
            f"the bytes of {brief(stored.tensor.name)} do not fit its type, {brief(stored.dtype)}"
        )
    return body


def _check_form(stored: ArrayRef | ChunkedRef, form: tuple[str, Index], library: str, place: str) -> None:
    if form != (stored.dtype, stored.shape):
        saved = f"{brief(stored.dtype)} {list(stored.shape)}"
        raise ValueError(f"{place} is {form[0]!r} {list(form[1])}, but {saved} was saved")
    if isinstance(stored, ChunkedRef) and library != "torch":
        raise TypeError(f"{place} must be a PyTorch tensor, since ranks saved it in chunks")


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
