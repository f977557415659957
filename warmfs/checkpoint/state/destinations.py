"""Where each stored array goes: into the user's own, or into a new one."""

import io
from collections.abc import Callable, Hashable
from typing import Any

from warmfs.checkpoint.arrays import library_named, name_of_library
from warmfs.checkpoint.arrays.base import Unsupported
from warmfs.checkpoint.arrays.bodies import Body, Flat
from warmfs.checkpoint.format.checks import Malformed, shown
from warmfs.checkpoint.format.tree import ArrayRef, BytesRef, ChunkedRef
from warmfs.checkpoint.state.keys import Path, place_of

Later = Callable[[], Any]  # Gives the value, once the bodies have been filled.


class Destinations:
    def __init__(self) -> None:
        self._bodies: dict[Hashable, list[tuple[str, Body]]] = {}  # By destination, with tensors' names.
        self._allocated: dict[Hashable, Any] = {}
        self._finished: dict[Hashable, Any] = {}
        self.has_own_arrays = self.has_new_arrays = False

    def bodies(self) -> dict[str, list[Body]]:
        """What each tensor must be written to."""
        found: dict[str, list[Body]] = {}
        for pairs in self._bodies.values():
            for name, body in pairs:
                found.setdefault(name, []).append(body)
        return found

    def for_bytes(self, stored: BytesRef) -> Later:
        stream = io.BytesIO(bytes(stored.tensor.size))  # Once its view is released, it gives them uncopied.
        view = stream.getbuffer()
        self._bodies[object()] = [(stored.tensor.name, Flat(view))]

        def finish() -> bytes:
            view.release()
            return stream.getvalue()

        return finish

    def for_array(self, stored: ArrayRef | ChunkedRef, own: Any, path: Path) -> Later:
        """`own` is what `into` holds in this place, which need not be an array."""
        library = name_of_library(own)
        self.has_own_arrays |= library is not None
        self.has_new_arrays |= library is None
        if library == "jax":
            return self._like_jax(stored, own, path)
        if library:
            self._into_own(stored, own, library, path)
            return lambda: own
        if isinstance(stored, ChunkedRef):
            whole = library_named("torch").allocate(stored.dtype, stored.shape).array
            self._into_own(stored, whole, "torch", path)
            return lambda: whole
        filled = self._allocate(stored, stored.library)

        def finish() -> Any:
            if stored not in self._finished:
                self._finished[stored] = library_named(stored.library).finish(filled, stored)
            return self._finished[stored]

        return finish

    def _allocate(self, stored: ArrayRef, library: str) -> Any:
        """Tied arrays get one memory."""
        key = stored.tensor.name, stored.dtype, library
        if key not in self._allocated:
            self._allocated[key], body = library_named(library).allocate(stored.dtype, stored.shape)
            self._bodies[key] = [_fitted(stored, body)]
        return self._allocated[key]

    def _into_own(self, stored: ArrayRef | ChunkedRef, own: Any, library: str, path: Path) -> None:
        try:
            array = library_named(library).describe(own)
        except Unsupported as reason:
            raise TypeError(f"Cannot fill {place_of(path, 'into')}: it is {reason}") from None
        _check_form(stored, (array.dtype, array.shape), path)
        if not array.is_writable:
            raise ValueError(
                f"Cannot fill {place_of(path, 'into')}: it is read-only, or repeats its elements"
            )
        if isinstance(stored, ArrayRef):
            pairs = [_fitted(stored, array.body)]
        else:
            pairs = _chunks_into(stored, own, path)
        # Of two tensors for one memory the later wins, as in `load_state_dict`.
        self._bodies[library, array.identity] = pairs

    def _like_jax(self, stored: ArrayRef | ChunkedRef, own: Any, path: Path) -> Later:
        from warmfs.checkpoint.arrays import of_jax

        _check_form(stored, of_jax.stored_form(own), path)
        if isinstance(stored, ChunkedRef):
            raise _needs_tensor(path)
        if stored.key_kind != of_jax.key_kind(own):
            raise ValueError(f"{place_of(path, 'into')} and what was saved are not random keys of one kind")
        filled = self._allocate(stored, "jax")
        return lambda: of_jax.finish(filled, stored, like=own)


def _chunks_into(stored: ChunkedRef, own: Any, path: Path) -> list[tuple[str, Body]]:
    from warmfs.checkpoint.arrays import of_torch

    if name_of_library(own) != "torch":
        raise _needs_tensor(path)
    pairs = []
    for offsets, chunk in stored.chunks.items():
        part = own.detach()[
            tuple(slice(at, at + size) for at, size in zip(offsets, chunk.shape, strict=True))
        ]
        pairs.append(_fitted(chunk, of_torch.window(part, chunk, (0,) * len(offsets))))
    return pairs


def _fitted(stored: ArrayRef, body: Body) -> tuple[str, Body]:
    if body.size != stored.tensor.size:
        raise Malformed(
            f"the bytes of {shown(stored.tensor.name)} do not fit its type, {shown(stored.dtype)}"
        )
    return stored.tensor.name, body


def _check_form(stored: ArrayRef | ChunkedRef, form: tuple[str, tuple[int, ...]], path: Path) -> None:
    if form != (stored.dtype, stored.shape):
        saved = f"{shown(stored.dtype)} {list(stored.shape)}"
        raise ValueError(f"{place_of(path, 'into')} is {form[0]!r} {list(form[1])}, but {saved} was saved")


def _needs_tensor(path: Path) -> TypeError:
    return TypeError(f"{place_of(path, 'into')} must be a PyTorch tensor, since ranks saved it in chunks")
