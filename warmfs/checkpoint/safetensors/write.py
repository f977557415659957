"""Laying a model's files down in a folder, which may hold an older model under the same names.

All the weights are sent first, and those that would change what the folder loads as are left uncommitted. Up
to there, a failure leaves the old model as it was. Then come a few small requests: the old model's index or
file goes, the config is written, the weights are committed, and the new index comes last. So the folder loads
as the old model, as the new one, or not at all.
"""

import contextlib
import errno
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from warmfs.checkpoint.errors import Malformed
from warmfs.checkpoint.run.folder import read_document
from warmfs.checkpoint.safetensors import folders
from warmfs.checkpoint.safetensors.folders import EXTENSION
from warmfs.checkpoint.safetensors.header import MAX_HEADER_BYTES, build_header
from warmfs.checkpoint.safetensors.weights import ADAPTER_CONFIG, CONFIG, MAX_DOCUMENT_BYTES, Weight
from warmfs.client import Client, Entry, Place, WriteSpec
from warmfs.errors import MISSING, is_refusal, logger, os_error
from warmfs.options import parse_one, parse_size
from warmfs.runtime import loop
from warmfs.urls import prefix_of

Stream = Callable[[Sequence[Weight]], Iterable[memoryview]]  # Their bytes. Each view is used before the next.

SHARD_SIZE = 5_000_000_000

_MAX_TENSORS = 50_000  # In a shard, which keeps its header below the limit.
_SHARDS_AT_ONCE = 2  # Each sends its own parts in parallel. A second fills the pause at the end of the first.


class Written(NamedTuple):
    tensor_count: int
    size: int
    file_count: int


class ModelWriter:
    """A URL that ends in `.safetensors` is the one file, and any other is the folder."""

    def __init__(
        self, client: Client, place: Place, max_shard_size: Any, metadata: Mapping[str, str] | None = None
    ) -> None:
        self._client = client
        self.is_folder = place.has_slash or not place.name.endswith(EXTENSION)
        if self.is_folder:
            self._prefix, self._stem = prefix_of(place.name), "model"
            size = SHARD_SIZE if max_shard_size is None else max_shard_size
            self._shard_size: float = parse_one("max_shard_size", parse_size, size)
        elif max_shard_size is None:
            folder, slash, base_name = place.name.rpartition("/")
            self._prefix, self._stem, self._shard_size = (
                folder + slash,
                base_name.removesuffix(EXTENSION),
                math.inf,
            )
        else:
            raise ValueError(f"{client.url(place.name)!r} names one file; for max_shard_size, name a folder")
        self._metadata = {"format": "pt", **(metadata or {})}
        if not all(isinstance(each, str) for item in self._metadata.items() for each in item):
            raise TypeError("The keys and values of metadata must all be str")
        self._client.naming.check_removable(self._prefix + self._stem + EXTENSION)  # It may be read-only.

    def write(self, weights: Sequence[Weight], stream: Stream, documents: Mapping[str, bytes]) -> Written:
        is_adapter = self.is_folder and ADAPTER_CONFIG in documents
        client, prefix, stem = self._client, self._prefix, "adapter_model" if is_adapter else self._stem
        packs = self._pack(weights)
        shards = dict(zip(folders.file_names(stem, len(packs)), packs, strict=True))
        headers = {
            name: build_header([each.tensor for each in some], self._metadata)
            for name, some in shards.items()
        }
        if max(map(len, headers.values())) > MAX_HEADER_BYTES:
            raise ValueError(
                "A file's header would be larger than the limit; shorten the metadata, or use shards"
            )
        single, index, old = stem + EXTENSION, folders.index_name(stem), self._old_files(stem)
        indexed = self._files_in(index) if index in old else set()
        changed = {name: data for name, data in documents.items() if self._read(name) != data}
        size = sum(weight.tensor.size for weight in weights)
        staged, added = list[Any](), list[str]()

        def send(name: str) -> None:
            is_staged = name in old or name == single
            with client.open(prefix + name, "w", autocommit=not is_staged) as file:
                file.write(headers[name])
                for data in stream(shards[name]):
                    file.write(data)
            staged.append(file) if is_staged else added.append(name)

        try:
            if (
                indexed & shards.keys() - old
            ):  # A new shard would stand in for one that the old model has lost.
                self._delete([index])
            client.workers.map(send, list(shards), most=_SHARDS_AT_ONCE)
            is_one_write = single in shards and not changed
            self._delete(old & {index})
            self._delete(old & {single} if not is_one_write else ())
            client.workers.map(lambda name: self._put(name, changed[name]), list(changed))
            client.workers.map(lambda file: file.commit(), staged)
        except BaseException:
            for file in staged:
                file.discard()
            with contextlib.suppress(OSError):
                self._delete(added)
            raise
        if single not in shards:
            homes = {weight.tensor.name: name for name, some in shards.items() for weight in some}
            self._put(
                index,
                folders.build_index({each.tensor.name: homes[each.tensor.name] for each in weights}, size),
            )
        self._delete((old | indexed) - shards.keys() - {index, single})
        if self.is_folder and not is_adapter and CONFIG not in documents and self._read(CONFIG) is None:
            message = "%r has no config.json, which from_pretrained needs; give a config, or copy one there"
            logger.warning(message, client.url(prefix))
        return Written(len(weights), size, len(shards))

    def _pack(self, weights: Sequence[Weight]) -> list[list[Weight]]:
        packs, size = [list[Weight]()], 0
        for weight in weights:
            is_full = size + weight.tensor.size > self._shard_size or len(packs[-1]) == _MAX_TENSORS
            if self.is_folder and packs[-1] and is_full:
                packs.append([])
                size = 0
            packs[-1].append(weight)
            size += weight.tensor.size
        return [sorted(pack, key=lambda weight: -weight.tensor.dtype.size) for pack in packs]

    def _old_files(self, stem: str) -> set[str]:
        """The base names of the model that is being replaced."""
        client, prefix = self._client, self._prefix
        folder = prefix.rstrip("/") if self.is_folder else ""
        try:
            if folder and loop.run(client.is_file(folder)) and not loop.run(client.directory(folder)):
                raise os_error(errno.ENOTDIR, client.url(folder))
            entries = loop.run(client.list_prefix(prefix + stem))
        except PermissionError as error:  # One file can be written by one who may not list.
            if self.is_folder or not is_refusal(error):
                raise
            return set()
        names = {entry.name[len(prefix) :] for entry in entries if not entry.is_directory}
        starts = stem + EXTENSION, folders.index_name(stem)
        return {name for name in names if name in starts or folders.is_shard_of(stem, name)}

    def _files_in(self, index: str) -> set[str]:
        """The shards beside it that the old index names."""
        try:
            data = read_document(self._client, self._prefix + index, folders.MAX_INDEX_BYTES)[1]
            names = set(folders.parse_index(data).values())
        except (Malformed, *MISSING):
            return set()
        return {name for name in names if name.endswith(EXTENSION) and "/" not in name}

    def _read(self, name: str) -> bytes | None:
        with contextlib.suppress(Malformed, *MISSING):
            return read_document(self._client, self._prefix + name, MAX_DOCUMENT_BYTES)[1]
        return None

    def _put(self, name: str, data: bytes) -> None:
        loop.run(self._client.put_direct(WriteSpec(self._prefix + name), memoryview(data)))

    def _delete(self, names: Iterable[str]) -> None:
        loop.run(self._client.delete([Entry(self._prefix + name) for name in names]))
