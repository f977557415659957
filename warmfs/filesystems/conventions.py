"""How fsspec, and the libraries that use it, call a filesystem and what they expect back."""

import functools
import io
import itertools
import re
import sys
from collections.abc import Callable, Collection, Iterator, KeysView, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from warmfs.client import Condition, Entry, IfAbsent, Place, note_local_file
from warmfs.options import refuse_unknown, without_hints
from warmfs.runtime.loop import Work, run
from warmfs.runtime.propagation import frames
from warmfs.urls import url_of

P = ParamSpec("P")
R = TypeVar("R")
Details = dict[str, Any]  # What `info` returns.

# What libraries pass to any call. None of it can change a result, so it is accepted and ignored.
_CALL_HINTS = {
    "batch_size",
    "batchsize",
    "block_size",
    "buffering",
    "cache_options",
    "cache_type",
    "chunksize",
    "concurrency",
    "consistency",
    "fill_cache",
    "max_concurrency",
    "size",
    "timeout",
}
_SWITCHES_LEFT_OFF = ("preserve_etag", "requester_pays", "versions")
_MODE = re.compile(r"[rwxa][bt]?|[bt][rwxa]")
_OPENS_TO_SEEK, _OPENS_TO_STREAM = "FSSpecHandler.open_input_file", "FSSpecHandler.open_input_stream"
VERSION_ARGUMENTS = ("version_id", "generation")


def operation(
    method: Callable[P, Work[R]], shortcut: Callable[..., R | None] | None = None
) -> Callable[P, R]:
    """A blocking method that drives the coroutine, unless the `shortcut` has the answer at hand."""

    @functools.wraps(method)
    def driven(*given: P.args, **named: P.kwargs) -> R:
        return (shortcut and shortcut(*given, **named)) or run(method(*given, **named))

    return driven


def operation_after(shortcut: Callable[..., R | None]) -> Callable[[Callable[P, Work[R]]], Callable[P, R]]:
    return functools.partial(operation, shortcut=shortcut)


def coroutine_of(method: Callable[..., R]) -> Callable[..., Work[R]]:
    """What an `operation` drives. It takes the filesystem first."""
    unwrapped: Any = method
    return unwrapped.__wrapped__  # type: ignore[no-any-return]


class StripProtocol:
    """fsspec calls `_strip_protocol` on lists too, and on classes, which know only the text of a path."""

    def __get__(self, fs: Any, cls: Any) -> Callable[[Any], Any]:
        def strip(path: Any) -> Any:
            if isinstance(path, list):
                return [self.__get__(fs, cls)(each) for each in path]
            if fs is None:
                return cls.driver.parse_name(url_of(path))
            note_local_file(name := fs._name(path))
            return name

        return strip


def without_own_options(
    arguments: Mapping[str, Any], own: Mapping[str, Any], kept: Collection[str]
) -> dict[str, Any]:
    """Scripts hand `open` the options of their filesystem too. s3fs ignores them there, `anon` included."""
    return {
        name: value
        for name, value in without_hints(arguments).items()
        if name not in ("anon", "skip_instance_cache")
        and (name not in own or own[name] != value or name in kept)
    }


def refuse_arguments(arguments: Mapping[str, Any], known: Collection[str] = ()) -> None:
    """One that is None, as wrappers pass for what they were not given, asks for nothing."""
    if arguments:
        asked = [
            name
            for name, value in arguments.items()
            if value is not None and not (value is False and name in _SWITCHES_LEFT_OFF)
        ]
        refuse_unknown(asked, {*_CALL_HINTS, *known}, "argument")


def asks_for_version(arguments: Mapping[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in VERSION_ARGUMENTS)


def is_many(paths: Any) -> bool:
    return isinstance(paths, list | tuple | set | frozenset | Iterator | KeysView)


def has_slash(path: Any) -> bool:
    return url_of(path).endswith("/")


def to_places(paths: Any, to_name: Callable[[Any], str]) -> Place | list[Place]:
    if is_many(paths):
        return [Place.of(path, to_name(path)) for path in paths]
    return Place.of(paths, to_name(paths))


def one_range_each(count: int, starts: Any, ends: Any) -> tuple[list[Any], list[Any]]:
    """The starts and ends of `cat_ranges`, where one number may stand for all."""
    starts, ends = ([*edges] if hasattr(edges, "__len__") else [edges] * count for edges in (starts, ends))
    if not count == len(starts) == len(ends):
        raise ValueError(f"There are {count} paths, {len(starts)} starts and {len(ends)} ends")
    return starts, ends


def take_condition(mode: str, arguments: dict[str, Any]) -> Condition:
    """Takes adlfs's `overwrite` out of `arguments`."""
    check_choice("mode", mode, "overwrite", "create")
    return IfAbsent() if arguments.pop("overwrite", True) is False or mode == "create" else None


def check_mode(mode: str) -> None:
    if not _MODE.fullmatch(mode):
        problem = io.UnsupportedOperation if "+" in mode else ValueError
        raise problem(f"Cannot open in mode {mode!r}: use r, w, x or a, with b for bytes")


def check_choice(name: str, value: str | None, *choices: str | None) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def is_called_by_a_mapper() -> bool:
    """A mapper hands its keys to `cat` and `rm` unescaped, and `fsspec.get_mapper` takes no subclass."""
    modules = map(frames.module_of, frames.outwards(sys._getframe()))
    return "fsspec.mapping" in itertools.takewhile(
        lambda name: name.startswith(("warmfs.", "fsspec.")), modules
    )


def is_left_to_open(fs: Any, path: Any) -> bool:
    """pyarrow asks `isfile` only to raise before its next call, `open`, would. That costs a round trip."""
    if (opener := pyarrow_opener(2)) is None or has_slash(path):
        return False
    if opener == _OPENS_TO_SEEK:
        fs.client.expect_seeks(fs._name(path))
    return True


def pyarrow_opener(depth: int) -> str | None:
    """The method of pyarrow's that opens a file to read, if that is so many calls above the caller."""
    caller = sys._getframe(depth).f_back
    name = caller.f_code.co_qualname if caller else None
    return name if name in (_OPENS_TO_SEEK, _OPENS_TO_STREAM) else None


def raise_past_lightning(error: BaseException | None) -> None:
    """It swallows a `PermissionError` from the transaction of a save, and deletes the checkpoint before."""
    caller = sys._getframe(2)
    is_saving = caller.f_code.co_name == "_atomic_save" and "lightning" in frames.module_of(caller)
    if is_saving and isinstance(error, PermissionError):
        raise OSError(f"The checkpoint was not saved: {error}") from error


def listed_names(path: Any, entries: Sequence[Entry]) -> list[str]:
    """DuckDB calls `ls(url)` and reads details from the result. Users of s3fs, gcsfs and adlfs expect names.

    They are plain strings unless DuckDB may be the caller, since some serializers refuse a subclass.
    """
    if "duckdb" not in sys.modules or type(path) is not str or "://" not in path:
        return [entry.name for entry in entries]
    names = [_NameWithType(entry.name) for entry in entries]
    for name, entry in zip(names, entries, strict=True):
        name.kind = "directory" if entry.is_directory else "file"
    return list(names)


class _NameWithType(str):
    kind: str

    def __getitem__(self, key: Any) -> str:
        if isinstance(key, str):
            return {"name": str(self), "type": self.kind}[key]
        return super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
