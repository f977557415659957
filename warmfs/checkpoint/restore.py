"""Rebuilding a state from a step, in new arrays or in the user's own.

A restore first walks the stored tree beside the template. That chooses the memory for each tensor, and gives
a deferred result. The tensors are then fetched, and only then is the result made and `into` changed.
"""

import time
from collections.abc import Mapping
from typing import Any

from warmfs.checkpoint.arrays import Body, FlatBody, adapter_for
from warmfs.checkpoint.errors import parsing
from warmfs.checkpoint.fetch import copy_body, read_tensors
from warmfs.checkpoint.logs import log_restore
from warmfs.checkpoint.run.folder import Run, Step
from warmfs.checkpoint.state.decoder import Decoder
from warmfs.checkpoint.state.destinations import Destinations
from warmfs.checkpoint.state.encoder import select
from warmfs.checkpoint.state.limits import pausing_collector
from warmfs.checkpoint.state.template import Mode, Place, Template
from warmfs.options import MIB
from warmfs.runtime.buffers import allocate
from warmfs.runtime.memory import spare_bytes

_MAX_STAGED_BYTES = 256 * MIB
_MAX_STAGED_WHOLE = 1280 * MIB
_SHARE_OF_SPARE = 0.1  # Eight ranks of a machine may all take theirs at once.
_SHARE_OF_FREE_GPU = 0.75  # The rest is for temporaries, and for libraries with allocators of their own.
_FILLING_THREADS = 4


def restore(
    run: Run,
    step: Step,
    only: list[Any] | None,
    template: Template,
    device: Any = None,
    float_type: str | None = None,
) -> Any:
    """The user's own arrays are written only when every byte has proved sound.

    Those that fit wait meanwhile, on their GPU or in host memory. The others are read twice. The result takes
    over parts of the step's parsed tree, so a `Step` serves one restore.
    """
    subject, stored, started = f"Step {step.number}", step.manifest.state, time.monotonic()
    reading = parsing(run.client.url(step.folder), subject)
    arrays = Destinations(run, step, template, device, float_type)
    decoder = Decoder(template, arrays)
    is_large = len(step.data) > MIB
    with reading, pausing_collector(is_large):
        decoder.resolve_keys(stored)
        selection = select(
            stored, only, subject, template.tree if template.is_strict else None, template.children
        )
        root = Place((), selection, Mode.IN_PLACE if template.is_in_place else Mode.NEW, is_replaceable=False)
        finish = decoder.decode(stored, template.tree, root).get
    arrays.check_device()
    bodies, own = arrays.new_bodies, arrays.own_bodies()
    staged = _waiting_places(own)
    for name in own:
        bodies[name] += [staged[name]] if name in staged else []  # With no body, a tensor is only checked.
    read_tensors(run, step, bodies, with_headers=only is None)
    with reading, pausing_collector(is_large):
        result = finish()
    try:
        read_tensors(run, step, {name: own[name] for name in own if name not in staged})
    except BaseException as error:
        error.add_note("The step was sound, but into is only partly filled; restore it again.")
        raise

    run.client.workers.map(lambda name: copy_body(staged[name], own[name]), [*staged], _FILLING_THREADS)
    try:
        for assign in decoder.assignments:
            assign()
    except Exception as error:
        error.add_note("An object refused what was saved for it, so into is only partly filled.")
        raise
    log_restore(run, step, bodies, started)
    return result


def _waiting_places(own: Mapping[str, list[Body]]) -> dict[str, Body]:
    places, rooms = {}, dict[Any, float]({None: _host_room(own)})  # By GPU.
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


def _host_room(own: Mapping[str, list[Body]]) -> int:
    """More than the usual memory is taken only where that spares the whole second read."""
    size = sum(body.size for body, *_ in own.values() if not body.gpu)
    is_affordable = _MAX_STAGED_BYTES < size <= _MAX_STAGED_WHOLE and size <= spare_bytes() * _SHARE_OF_SPARE
    return size if is_affordable else _MAX_STAGED_BYTES
