"""`Snapshot`: a fixed list of files with their versions, and reading through it."""

import contextlib
import errno
import hashlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, overload

from warmfs import api
from warmfs.client import Client, Part, WrappedDriver, to_slice
from warmfs.data import saved
from warmfs.data.listing import list_files
from warmfs.data.saved import Kind, Saved
from warmfs.data.table import Table
from warmfs.errors import os_error
from warmfs.runtime.loop import run
from warmfs.runtime.stats import Statistics
from warmfs.urls import is_universal_path, to_url

File = int | str

_KIND = Kind(b"WARMSNAP", "snapshot", {"url": str, "prefix": str, "count": int, "source": str})


class Snapshot(Sequence[str]):
    """The files of a dataset as they were at one moment. Make one with `take` or `load`.

    It is a sequence of names in sorted order, relative to the folder that holds them all. Its methods take a
    file's number or its name. Every read gives the version that was listed, or raises `ObjectChangedError`
    if that has been replaced or deleted and is not cached.

    The first read of each file asks the store, as any read does. From then on, the same credentials read it
    from the caches with no request, in any process that has an equal snapshot and the same `cache_dir`.

    The list is one flat buffer, which forked workers share. It takes about 32 bytes for a file on S3, plus
    the part of its name that its neighbours lack. A snapshot can be pickled, with its options.

    Examples:
        >>> import warmfs
        >>> warmfs.filesystem("memory").pipe({"/pets/cat/1.jpg": b"meow", "/pets/dog/1.jpg": b"woof"})
        >>> snapshot = Snapshot.take("memory://pets")
        >>> list(snapshot), snapshot.read(0), snapshot.read("dog/1.jpg", 0, 2)
        (['cat/1.jpg', 'dog/1.jpg'], b'meow', b'wo')
    """

    def __init__(self, client: Client, options: Mapping[str, Any], contents: Saved) -> None:
        header, body = self._contents = contents
        self._client = client
        self._options = options
        self._table = Table(header["prefix"], header["count"], body)
        digest = hashlib.sha256(ascii(header["prefix"]).encode())
        digest.update(body)
        self._digest = digest.digest()
        self._files = client.pin(self._table.entry, len(self._table), self._digest)

    @classmethod
    def take(
        cls,
        source: Any,
        *,
        keep_at: Any = None,
        file_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """List a folder or a pattern, and pin the version of each file.

        Args:
            source: A URL, a local path or a `UPath`, or a list of them in one store. Each is a folder, a
                file or a pattern, and may have braces, as in `train-{000..127}.tar`. HTTP has no listings,
                so there it names each file, and the server must give a strong ETag or a modification time.
            keep_at: Where to keep the snapshot. If it is there already, it is loaded and nothing is listed.
                Otherwise it is taken and saved. When several ranks do so at once, all get the first one's.
            file_options: The options for `keep_at`. By default they are `options` if it is in the same kind
                of store, and otherwise none.
            **options: The options of the dataset's filesystem, such as `cache_dir`.
        """
        sources = list(source) if isinstance(source, list | tuple) else [source]
        if not sources:
            raise ValueError("A snapshot needs at least one folder, pattern or file")
        client, _, url = api.locate(sources[0], options)
        options = to_url(sources[0], options)[1]
        places = [client.place_of(to_url(each)[0]) for each in sources]
        named = sorted({client.url(place.name) for place in places})
        fingerprint = hashlib.sha256(ascii(named).encode()).hexdigest()

        def make() -> Saved:
            table = run(list_files(client, places))
            header = {"prefix": table.prefix, "count": len(table), "source": fingerprint}
            contents = Saved(header | {"url": _url_of_store(client, url, table)}, table.data)
            if keep_at is not None:
                _refuse_secrets(client, table)
            return contents

        if keep_at is None:
            return cls(client, options, make())
        place = _locate_beside(client, options, keep_at, file_options)
        contents = _checked(place, saved.read_or_make(place, _KIND, make))
        if contents.header["source"] != fingerprint:
            cause = "holds a snapshot of something else; delete it, or choose another keep_at"
            raise ValueError(f"{place.client.url(place.name)!r} {cause}")
        return cls(client, options, contents)

    @classmethod
    def load(cls, url: Any, *, file_options: Mapping[str, Any] | None = None, **options: Any) -> Self:
        """Open a saved snapshot. One that is damaged raises `ValueError`. The dataset's store is not asked.

        Args:
            url: The URL, local path or `UPath` at which it was saved.
            file_options: The options for `url`. By default a local file gets none, and any other URL gets
                `options`.
            **options: The options of the dataset's filesystem. They are never saved, so give them again.
        """
        is_remote = isinstance(url, str) and api.driver_of(to_url(url)[0]) is not api.driver_of(".")
        place = api.locate(url, options if file_options is None and is_remote else file_options)
        contents = _checked(place, saved.read(place, _KIND))
        return cls(api.filesystem_of(contents.header["url"], options).client, options, contents)

    def save(self, url: Any, *, file_options: Mapping[str, Any] | None = None) -> None:
        """Write the names, sizes and versions to a file, which holds no options and no credentials.

        HTTP URLs with a login or a query are refused, since those may be secrets.

        Args:
            url: A URL, a local path or a `UPath`.
            file_options: The options for `url`. By default they are the snapshot's own if it is the same kind
                of store, and otherwise none.
        """
        _refuse_secrets(self._client, self._table)
        saved.write(self._locate(url, file_options), _KIND, self._contents)

    @property
    def digest(self) -> str:
        """Text that is equal for two snapshots only if they have the same files in the same versions."""
        return self._digest.hex()

    def __len__(self) -> int:
        return len(self._table)

    @overload
    def __getitem__(self, number: int) -> str: ...

    @overload
    def __getitem__(self, number: slice) -> list[str]: ...

    def __getitem__(self, number: int | slice) -> str | list[str]:
        if isinstance(number, slice):
            return [self._table.name(each) for each in range(len(self))[number]]
        return self._table.name(self._number(operator.index(number)))

    def __iter__(self) -> Iterator[str]:
        return map(self._table.name, range(len(self)))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find(name) is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<warmfs snapshot of {len(self):,} files under {self._client.url(self._table.prefix)!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._client, self._options, self._contents)

    def index(self, name: str, start: int = 0, stop: int | None = None) -> int:
        """Return the number of the file with this name."""
        if (number := self._find(name)) is None or number not in range(len(self))[start:stop]:
            raise ValueError(f"The snapshot has no file {name!r}")
        return number

    def url(self, file: File) -> str:
        """Return the file's URL, without any login or query."""
        return self._client.url(self._table.entry(self._number(file)).name)

    def size(self, file: File) -> int | None:
        """Return the file's size in bytes, or `None` if its web server does not say."""
        return self._table.entry(self._number(file)).known_size

    def version(self, file: File) -> str:
        """Return the pinned version, such as an ETag or a generation."""
        return self._table.entry(self._number(file)).version

    def read(self, file: File, start: int | None = None, end: int | None = None) -> bytes:
        """Return the file's bytes, or those from `start` to `end` by Python's rules for slices."""
        part = Part(self._number(file), to_slice(start, end))
        found = self._files.read_cached(part)
        return _or_raise(run(self._files.read_many([part]))[0][0]) if found is None else found

    def read_many(self, files: Iterable[File | tuple[File, int | None, int | None]]) -> list[bytes]:
        """Read files, or ranges given as `(file, start, end)`, in parallel. The results are in that order."""
        if isinstance(files, str):
            raise TypeError("read_many takes a list of files; for one file, use read")
        parts = [
            Part(self._number(each[0]), to_slice(*each[1:]))
            if isinstance(each, tuple)
            else Part(self._number(each))
            for each in files
        ]
        return list(map(_or_raise, run(self._files.read_many(parts))[0]))

    def open(
        self,
        file: File,
        mode: str = "rb",
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> Any:
        """Open the file for reading, as the built-in `open` does. The mode is `rb`, or `r` for text."""
        if mode not in ("rb", "r", "rt"):
            raise ValueError(f"A snapshot is read-only, so the mode must be 'rb' or 'r', not {mode!r}")
        text = None if mode == "rb" else {"encoding": encoding, "errors": errors, "newline": newline}
        return self._client.reader(run(self._files.open(self._number(file))), None, text, None)

    def local_path(self, file: File) -> contextlib.AbstractContextManager[str]:
        """Return a context with the path of a read-only copy in the disk cache, which stays until it ends."""
        return self._files.local_path(self._number(file))

    def prefetch(self, files: Iterable[File] | None = None, *, callback: Any = None) -> list[str]:
        """Download all the files, or those given, into the disk cache, or without one into RAM.

        Returns the names of those that there was no room for. `callback` is an fsspec callback, for progress.
        """
        if isinstance(files, str):
            files = [files]
        numbers = range(len(self)) if files is None else list(dict.fromkeys(map(self._number, files)))
        return [self[number] for number in run(self._files.prefetch(numbers, callback))]

    def stats(self) -> Statistics:
        """Return the requests, bytes and cache hits of its filesystem, with those of forked workers."""
        return self._client.statistics()

    def _find(self, name: str) -> int | None:
        number = self._table.first_from(name)
        return number if number < len(self) and self._table.name(number) == name else None

    def _number(self, file: File) -> int:
        if isinstance(file, str):
            if (number := self._find(file)) is None:
                advice = f"its names are relative, such as {self._table.name(0)!r}"
                raise os_error(errno.ENOENT, file, f"The snapshot has no such file; {advice}")
            return number
        if not -len(self._table) <= (number := operator.index(file)) < len(self._table):
            raise IndexError(f"The snapshot has {len(self):,} files, and so none with the number {number:,}")
        return number % len(self._table)

    def _locate(self, url: Any, file_options: Mapping[str, Any] | None) -> api.Location:
        return _locate_beside(self._client, self._options, url, file_options)


def _locate_beside(
    client: Client, options: Mapping[str, Any], url: Any, file_options: Mapping[str, Any] | None
) -> api.Location:
    """For a file that is saved with the dataset, or anywhere else. A `UPath` has options of its own."""
    is_alike = not is_universal_path(url) and isinstance(client.driver, api.driver_of(to_url(url)[0]))
    return api.locate(url, options if file_options is None and is_alike else file_options)


def _url_of_store(client: Client, typed: str, table: Table) -> str:
    """A URL without secrets that leads to the same filesystem."""
    if "account_name" in client.driver.options_in(typed):  # Azure's, which only the host names.
        return "/".join(typed.split("/")[:3])
    url = client.url(table.prefix if client.limits.has_listings else table.entry(0).name)
    return f"warm::{url}" if isinstance(client.driver, WrappedDriver) else url


def _refuse_secrets(client: Client, table: Table) -> None:
    if "://" in table.entry(0).name:
        for name in (table.entry(number).name for number in range(len(table))):
            if (shown := client.url(name)) != name:
                cause = "may hold a secret in its login or query, so the snapshot cannot be saved"
                raise ValueError(f"{shown!r} {cause}; pass the secret in headers= instead")


def _checked(place: api.Location, contents: Saved) -> Saved:
    if not Table("", contents.header["count"], contents.body).is_sound():
        raise saved.damaged(place, _KIND, "its list of files is malformed")
    return contents


def _or_raise(result: bytes | OSError) -> bytes:
    if isinstance(result, OSError):
        raise result
    return result
