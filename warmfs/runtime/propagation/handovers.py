"""Wraps the standard library's ways to hand work over, so that what a clean-up hands over has its cause."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import Queue
from types import BuiltinMethodType, CoroutineType, FunctionType, MethodType
from typing import Any

from warmfs.runtime.imports import when_imported
from warmfs.runtime.propagation import causes, feeders, queues, tasks

_NAMED_CALLS = BuiltinMethodType, CoroutineType, FunctionType, MethodType
_POOL_CALLS = "apply_async", "_map_async", "imap", "imap_unordered"  # The others call these.


def watch() -> None:
    """On import, since a feeder may fail while its worker has yet to open the first file."""
    causes.begin_watching()
    _wrap(Future, "__init__", _make_job)
    _wrap(threading.Thread, "start", _start_thread)
    _watch_queue(Queue)
    when_imported("asyncio.queues", lambda module: _watch_queue(module.Queue))
    when_imported("asyncio.base_events", lambda module: _watch_loop(module.BaseEventLoop))
    when_imported("uvloop", lambda module: _watch_loop(getattr(module, "Loop", object)))
    when_imported("multiprocessing.pool", lambda module: _watch_pool(module.ThreadPool))


def _watch_queue(channel: type) -> None:
    _wrap(channel, "_put", queues.put)
    _wrap(channel, "_get", queues.get)


def _watch_loop(loop: type) -> None:
    _wrap(loop, "create_task", _make_task)


def _watch_pool(pool: type) -> None:
    for name in _POOL_CALLS:
        _wrap(pool, name, _apply)


@functools.cache
def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    with contextlib.suppress(AttributeError, TypeError):  # gevent puts compiled classes in their places.
        original, is_finalizing = getattr(owner, name), sys.is_finalizing  # By then our globals may be gone.

        @functools.wraps(original)
        def wrapper(*given: Any, **named: Any) -> Any:
            return original(*given, **named) if is_finalizing() else around(original, *given, **named)

        setattr(owner, name, wrapper)


def _make_job(original: Callable[..., None], job: Any, /) -> None:
    original(job)
    if cause := causes.current_cause():
        Future.add_done_callback(job, causes.note_job(job, cause))


def _is_close(call: Any) -> bool:
    """A thread or a task that is made for this call is a job, and does not go on to other things."""
    return type(call) in _NAMED_CALLS and call.__name__ in ("close", "aclose")


def _apply(original: Callable[..., Any], pool: object, /, func: Any, *given: Any, **named: Any) -> Any:
    """A `ThreadPool` has no job to note a cause on, so its thread bears it during each call."""
    cause, call = causes.current_cause(), feeders.PoolCall(func)

    def work(*given: Any, **named: Any) -> Any:
        causes.note(thread := threading.current_thread(), cause)
        try:
            return call.run(*given, **named)
        finally:
            causes.note(thread, None)

    result = original(pool, work if cause else call.run, *given, **named)
    call.handles.append(weakref.ref(result))
    return result


def _start_thread(original: Callable[..., Any], thread: object, /, *given: Any, **named: Any) -> Any:
    if cause := causes.current_cause():
        (causes.note_job if _is_close(vars(thread).get("_target")) else causes.note)(thread, cause)
    return original(thread, *given, **named)


def _make_task(original: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    task = original(*given, **named)
    if cause := causes.current_cause():
        if _is_close(tasks.call_of(task)):
            task.add_done_callback(causes.note_job(task, cause))
        else:
            causes.note(task, cause)
    if made_at := getattr(task, "_source_traceback", None):  # In debug mode, which should name the caller.
        made_at[:] = [each for each in made_at if each.filename != __file__]
    return task
