"""The package's top-level functions, which take plain URLs such as `s3://`, and `locate`.

`locate` finds the client of a URL, for gfile, checkpoints and the command.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import fsspec

from warmfs.client import Client, Driver, Place
from warmfs.errors import shortened
from warmfs.filesystems import (
    AzureFileSystem,
    GcsFileSystem,
    LocalFileSystem,
    MemoryFileSystem,
    S3FileSystem,
    WarmFileSystem,
    WebFileSystem,
    WrappedFileSystem,
)
from warmfs.options import unquote
from warmfs.runtime.imports import when_imported
from warmfs.runtime.loop import run
from warmfs.urls import is_plain_path, is_universal_path, split_scheme, to_url

_CLOUDS = (S3FileSystem, GcsFileSystem, AzureFileSystem)
_BY_SCHEME: dict[str, type[WarmFileSystem]] = {
    scheme: cls
    for cls in (*_CLOUDS, WebFileSystem, LocalFileSystem, MemoryFileSystem, WrappedFileSystem)
    for scheme in cls.protocol
}
_FILE_OPTIONS = ("content_type", "metadata", "version_id")


class Location(NamedTuple):
    """Where a URL leads."""

    client: Client
    place: Place
    url: str  # As it was given, as text.

    @property
    def name(self) -> str:
        return self.place.name


def filesystem(protocol: Any, **options: Any) -> WarmFileSystem:
    """Return the fsspec filesystem of a store.

    Equal options and an equal environment give the same object on every thread. Pass
    `skip_instance_cache=True` to get one with its own connections, metadata, statistics and transactions.
    Filesystems with equal `cache_*` options and the same `clock` share one RAM cache.

    A filesystem's methods accept a `pathlib.Path` or a `UPath` wherever they accept a path. They refuse a
    `UPath` that has another protocol or other options, and the local side of `get` and `put` must be local.

    The page "Options" lists the options. These are their finer points:

    - `None` and empty text count as not given. Only the options that every store has can be set as `WARMFS_*`
      variables, so `WARMFS_ENDPOINT_URL` and the like are errors.
    - With `cache_bytes=0`, reads work, but nothing is kept or read ahead. In a small cache, the default block
      size is halved until 16 blocks fit. `cache_max_age` only frees memory, and has no effect on freshness.
    - `cache_dir` expands `~` and variables such as `$HOME`, and an unset variable is an error. `"off"` or
      `False` overrides `WARMFS_CACHE_DIR`, and so does `cache_dir_bytes=0`. A limit under 160 KiB holds
      nothing. One under 4,096 bytes is taken for a forgotten unit, so it logs a warning and evicts nothing.
    - The disk cache fetches whole blocks of 1 MiB. They are 64 KiB if `cache_block_size` is under 256 KiB or
      `cache_dir_bytes` is under 32 MiB. Reads of 128 KiB or more from disk skip the RAM cache, since the
      system's page cache holds one copy for all processes.
    - With `metadata_ttl`, up to 100,000 entries are kept in each of four tables.
    - By default, a request of up to 256 KiB counts as a quarter of one towards `max_concurrency`, and all
      requests use no more than a quarter of `ulimit -n`. The fallback allows 16 requests, or 64 small ones.
      A value that you give counts every request alike. Hedges come on top.
    - By default, parts double in size after every tenth of the store's limit on their number. S3 accepts a
      `part_size` from 5 MiB to 5 GiB.
    - A SOCKS proxy always uses the fallback transport.
    - On S3, `signature_version` is `"s3v4"` or botocore's `UNSIGNED`. The variables that count include
      `AWS_PROFILE`, `AWS_REGION`, `AWS_DEFAULT_REGION`, `AWS_ENDPOINT_URL`, `AWS_ENDPOINT_URL_S3`,
      `AWS_CA_BUNDLE`, `AWS_USE_FIPS_ENDPOINT`, `AWS_USE_DUALSTACK_ENDPOINT` and
      `AWS_RESPONSE_CHECKSUM_VALIDATION`.
    - On S3, `endpoint_url` overrides the FIPS, dual-stack and accelerate settings. With
      `response_checksum_validation="when_required"`, only an ETag that is an MD5 is checked.
    - On GCS, a `STORAGE_EMULATOR_HOST` without a scheme uses HTTP, and gets your default credentials only if
      it answers 401.
    - On Azure, `credential` may also be an `AzureSasCredential` or an `AzureNamedKeyCredential`. The
      variables are `AZURE_STORAGE_CONNECTION_STRING`, `AZURE_STORAGE_ACCOUNT_NAME` or
      `AZURE_STORAGE_ACCOUNT`, `AZURE_STORAGE_ACCOUNT_KEY` or `AZURE_STORAGE_KEY`, `AZURE_STORAGE_SAS_TOKEN`,
      `AZURE_STORAGE_ANON`, `AZURE_STORAGE_TENANT_ID`, `AZURE_STORAGE_CLIENT_ID` and
      `AZURE_STORAGE_CLIENT_SECRET`. A key or SAS that they set for one account is never sent to another.
    - Over HTTP, `Range` and `Accept-Encoding` are warmfs's own headers, and yours are ignored.
    - The hints for every store include `block_size`, `cache_type`, `cache_options`, `use_listings_cache` and
      `requote_redirect_url=False` in `client_kwargs`. Callers whose options differ only in hints share one
      filesystem. `fs.open` ignores hints too, as well as `anon` and any option that the filesystem already
      has.

    Args:
        protocol: A scheme such as `"s3"`, `"gs"`, `"az"`, `"https"`, `"file"` or `"memory"`. A `UPath` gives
            the filesystem that it belongs to, with its options.
        **options: Any option of the store. An unknown name or a bad value raises `ValueError`.
    """
    if is_universal_path(protocol):
        return filesystem_of(protocol, options)
    return _class_of(str(protocol))(**options)


def open(
    url: Any,
    mode: str = "rb",
    *,
    compression: str | None = None,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    **options: Any,
) -> Any:
    """Open a URL, a local path or a `UPath`, as the built-in `open` does.

    A file that you write appears whole when it is closed. It is discarded instead if an exception that was
    raised after it was opened is still propagating. That includes `SystemExit`, `KeyboardInterrupt`,
    `GeneratorExit` and a cancellation. These rules also hold for `fs.open`, `fsspec.open`, `open_async` and
    `GFile`, in text and compressed modes, and under any wrapper.

    | What happens | Result |
    |---|---|
    | The `with` block ends normally, or you call `close()` with no exception in flight. | Written |
    | You call `close()` in an `except` clause, which has caught the exception. | Written |
    | You open, write and close a file while an exception is being handled. | Written |
    | The file is never closed, and is garbage collected or the program ends successfully. | Written |
    | A `finally` or an `__exit__` closes it during an exception, itself or through a worker. | Discarded |
    | C++ code, such as DuckDB's, closes or drops the file while it handles its own exception. | Discarded |
    | An exception ends the thread or the process that holds the file. | Discarded |
    | The task that opened it is cancelled, fails unawaited or never ends, with the file open. | Discarded |
    | An exception ends the task that wrote last to an unclosed file of `open_async`. | Discarded |
    | An exception cuts short a wrapper such as `GzipFile`, and the file is never closed. | Discarded |
    | The program ends while another thread that is writing the file still runs. | Discarded |
    | A `write` fails or is interrupted. Every later `write` and the `close` then raise. | Discarded |

    A worker closes a file for a `finally` or an `__exit__` in these cases:

    - The clean-up has submitted the job that closes the file to a pool of `concurrent.futures` or AnyIO, or
      has started a thread or a task whose function is named `close` or `aclose`.
    - The clean-up has started any other thread or task that closes it, has given the close to a `ThreadPool`,
      or has put the file or a sentinel on a plain `queue.Queue` or `asyncio.Queue` that this worker reads. A
      sentinel is `None`, `object()`, `""` or `b""`, unless the queue is a semaphore that holds only tokens.
      Such a worker may go on to other things, so it writes its file once the exception has been caught.
    - The only feeder of such a queue has put the sentinel from its clean-up, and its thread, task or pool's
      job has ended with that exception. Cancelling a feeder only ends its stream. To keep what was fed, catch
      the exception in the feeder, or in a task that is already awaiting just the feeder.

    A feeder's death spares a file that has outlasted an earlier stream of items, and the files of a worker
    that goes on to take another item. It spares those of the main thread, unless a task reads the queue
    there. A task also reads it through a pool's job that directly returns what it takes. The death
    spares the files of a worker that holds the feeder's thread or future in a variable, or whose functions
    and methods name it, since that worker can check on it. If that is an asyncio task or future, its
    exception must have been retrieved before the close.

    Work that was handed over before the exception is written, even if a clean-up waits for it. An `Event`, a
    flag or any other message hands over no close. The worker that receives it decides by itself, so it calls
    `discard()` or raises if its file is not to be written. To follow handovers, importing warmfs wraps
    `Future.__init__`, `Thread.start`, the event loops' `create_task`, the queues' `_put` and `_get`, and the
    calls of `ThreadPool`. fsspec imports warmfs when it first meets one of its URLs. An exception from before
    the import discards nothing, since the file may be its emergency save.

    Prefer a `with` block, because warmfs has to infer what happened to a file that is never closed:

    - If a function, a task or a pool's job drops its file and its exception is caught, the file is written.
    - If a call fails that received the file straight from `open`, as in `pickle.dump(value, fs.open(path,
      "wb"))`, the file is discarded. It is still written if you keep the exception beyond its `except`
      clause.
    - A wrapper such as `io.TextIOWrapper` that is garbage collected flushes into the file but leaves it open.
    - If nothing was written, the file creates an empty object but never replaces one.
    - At exit it is written after every `atexit` handler, so those may still write to it. A file that goes
      through `warm::` to a remote filesystem cannot wait that long, since a handler may close the connection.
      It gets what `logging` has buffered, and is written before the handlers that were registered before
      warmfs was first used. A write from one of those raises `ValueError`.
    - fsspec's `simplecache::` uploads a file only when you close it.
    - `SystemExit` is an exception, so it discards the files that are still open, unless warmfs sees that its
      status is 0 and that no signal caused it. A local variable's file is written when its function returns,
      even if that is `main` returning a failure. warmfs sees the status through `sys.monitoring`. For that,
      one of the tool ids 3, 4 and 5 must be free when the first file is opened for writing.
    - Python 3.11 has no `sys.monitoring`, so there warmfs wraps `sys.exit` when it is imported, and `exit`
      and `quit` with the first file. That misses `raise SystemExit`, and `sys.exit(main())` if `main` is the
      first to import warmfs. For those it works the status out again, if it consists of constants, variables,
      comparisons, conditions, `int`, `bool` and `len`. It can follow the result of `main` only if `main` has
      opened the process's first file. After a `finally` or a `with` block it trusts only constants and
      immutable locals. Any other status discards the files, even if it is 0. So does a function's own `raise
      SystemExit(0)`, and an `exit` that a library has imported before warmfs.

    A forked child cannot write, commit or discard a file that it inherits. A signal handler that writes or
    closes a file in the middle of that file's own `write` gets `RuntimeError`. If the file's parts need a
    lock that the interrupted call holds, the file is discarded after 5 seconds.

    A writer can `seek` back into its first part, where formats keep their headers, and within the part that
    it is filling. Writing over any other byte raises and discards the file, so a library that swallows the
    error publishes nothing. Where parts are sent one after another, as through `warm::`, changing a first
    part that has been sent makes `close()` raise. A file that is opened with `compression` is discarded if
    it seeks back at all, or is truncated. A codec that you put around the file, or that fsspec puts around
    the local file of `simplecache::`, refuses a seek by itself, and warmfs receives only its output.

    Args:
        url: The file. A `UPath` brings its own options. One whose protocol warmfs lacks, fsspec's own
            `memory` among them, is reached as if through `warm::`.
        mode: `r`, `w`, `x` or `a`, with `b` for bytes. Mode `x`, like `pipe_file(mode="create")`, raises
            `FileExistsError` if the object exists or another writer creates it first. If you may not read the
            object, that error comes from `close()`. Mode `a` always writes at the end, and makes a new
            version of the object, with the store copying what it can. If another writer changes the object
            first, its write stays and `close()` raises `ObjectChangedError`, or `FileExistsError` for a new
            object.
        compression: One of fsspec's compressions, such as `"gzip"`, or `"infer"` to go by the name.
        encoding: As for the built-in `open`.
        errors: As for the built-in `open`.
        newline: As for the built-in `open`.
        **options: The options of `filesystem`, and this file's `content_type`, `metadata` or `version_id`.
    """
    url, options = to_url(url, options)
    own = {name: options.pop(name) for name in _FILE_OPTIONS if name in options}
    fs = filesystem_of(url, options)
    return fs.open(
        url, mode, compression=compression, encoding=encoding, errors=errors, newline=newline, **own
    )


def copy(
    source: Any,
    target: Any,
    *,
    recursive: bool = False,
    overwrite: bool = True,
    source_options: Mapping[str, Any] | None = None,
    target_options: Mapping[str, Any] | None = None,
    callback: Any = None,
) -> None:
    """Copy a file, a pattern or a tree between any two stores.

    Targets are named by the rules of fsspec's `copy`. Within one filesystem, the store makes the copy itself.
    Otherwise each object streams through this process in parallel parts. Either way, each target appears
    whole and holds one version of its source. Between buckets it keeps the content headers and the metadata,
    unless the target's options give their own. A warning tells of any that the target's service cannot take.

    Before it copies anything, this refuses a listed name with a `.` or `..` segment, which could lead out of
    the target. For a local target it also refuses names that a folder cannot hold, such as one with a NUL, or
    `a/b` together with `a//b` or with a file `a`. `fs.get` does the same.

    Args:
        source: A URL, a local path or a `UPath`. A plain local path is not kept in the disk cache that
            `WARMFS_CACHE_DIR` names.
        target: A URL, a local path or a `UPath`.
        recursive: Whether to copy directories. Without it, a directory is an error.
        overwrite: If false, an existing target raises `FileExistsError`.
        source_options: The options of the source's filesystem.
        target_options: The options of the target's filesystem.
        callback: An fsspec callback, for progress.
    """
    client, origin, _ = _for_copying(source, source_options)
    to, place, _ = _for_copying(target, target_options)
    steps = run(client.plan(origin, to, place, recursive=recursive, may_skip_directories=False))
    run(client.copy(steps, to, overwrite=overwrite, ignore_missing=recursive, callback=callback))


def register() -> None:
    """Make fsspec and WebDataset use warmfs for plain cloud URLs, in every library of this process.

    This takes over `s3`, `s3a`, `gs`, `gcs`, `az`, `abfs` and `abfss`. It leaves `http` and `https` alone.
    WebDataset also learns warmfs's own schemes, whether you import it before or after.

    Forked workers inherit all this. Spawned ones import your script again, so call it at the top level there,
    and not under `if __name__ == "__main__"`.
    """
    for scheme, cls in _BY_SCHEME.items():
        if cls in _CLOUDS and not scheme.startswith("warm"):
            fsspec.register_implementation(scheme, cls, clobber=True)
    when_imported("webdataset.gopen", _register_with_webdataset)


def locate(url: Any, options: Mapping[str, Any] | None = None) -> Location:
    """For a URL, a local path or a `UPath`. Its client is that of the filesystem with the same options."""
    url, options = to_url(url, options)
    client = filesystem_of(url, options).client
    return Location(client, client.place_of(url), url)


def driver_of(url: str) -> type[Driver]:
    """The kind of store that a URL or a local path names."""
    return _class_of("warm" if url.startswith("warm::") else split_scheme(url)[0] or "file").driver


def filesystem_of(url: Any, options: Mapping[str, Any]) -> WarmFileSystem:
    """The filesystem of a URL, a local path or a `UPath`."""
    url, options = to_url(url, options)
    if url.startswith("warm::"):
        fs: WarmFileSystem = fsspec.url_to_fs(url, **options)[0]
        return fs
    cls = _class_of(split_scheme(url)[0] or "file")
    return cls(**{**cls.driver.options_in(url), **options})


def schemes() -> list[str]:
    return list(_BY_SCHEME)


def _register_with_webdataset(gopen: Any) -> None:
    """It opens URLs through a table of its own, and not through fsspec."""
    schemes = (scheme for scheme, cls in _BY_SCHEME.items() if cls in _CLOUDS or scheme.startswith("warm"))
    gopen.gopen_schemes.update(dict.fromkeys(schemes, _open_for_webdataset))


def _open_for_webdataset(url: str, mode: str = "rb", bufsize: int = -1, **options: Any) -> Any:
    return open(url, mode, **options)


def _for_copying(url: Any, options: Mapping[str, Any] | None) -> Location:
    """Uploading local files must not fill a disk cache that only the environment asks for."""
    url, options = to_url(url, options)
    return locate(url, {"cache_dir": False, **options} if is_plain_path(url) else options)


def _class_of(protocol: str) -> type[WarmFileSystem]:
    scheme = unquote(protocol).lower().removesuffix("://")
    cls = _BY_SCHEME.get(scheme) or fsspec.registry.get(scheme)  # A program may register stores of its own.
    if not (cls and issubclass(cls, WarmFileSystem)):
        known = ", ".join(sorted(name for name in _BY_SCHEME if not name.startswith("warm")))
        advice = f"for any other of fsspec's, write warm::{scheme if scheme.isalnum() else 'protocol'}://..."
        raise ValueError(f"Unknown protocol {shortened(protocol)!r}; warmfs has {known}; {advice}")
    return cls
