"""`load_safetensors`, which reads anyone's safetensors file or sharded index by parallel ranges."""

import functools
import re
from typing import Any

from warmfs.api import locate
from warmfs.checkpoint import errors, manifest
from warmfs.checkpoint.arrays import adapter_for
from warmfs.checkpoint.errors import Incompatible, Malformed, brief, parsing
from warmfs.checkpoint.fetch import BadBlock, File, blocks_of, fetch
from warmfs.checkpoint.manifest import DTYPES_BY_CODE, LENGTH_BYTES, MAX_TABLE_BYTES, Tensor
from warmfs.checkpoint.run import read_document
from warmfs.checkpoint.state import parse_only, select
from warmfs.checkpoint.tree import LIBRARIES, ArrayRef
from warmfs.client import Client, Entry, retry_read
from warmfs.options import KIB, MIB, one_of, parse_one
from warmfs.runtime import loop
from warmfs.runtime.parallel import blocking, gather

_SUBJECT = "The safetensors file"
_FIRST_BYTES = 64 * KIB  # Most headers fit, and then cost one request.
_MAX_INDEX_BYTES = 100 * MIB
_SPELLINGS = {"np": "numpy", "pt": "torch", "pytorch": "torch", "flax": "jax"}  # safetensors' own.
_LEADS_OUT = re.compile(r"(^|/)\.{0,2}(/|$)|[\\:]")


@loop.signal_safe
def load_safetensors(
    url: Any, only: Any = None, *, framework: str = "numpy", **options: Any
) -> dict[str, Any]:
    """Read anyone's safetensors file by parallel ranges, and return its tensors by name.

    Such files have no checksums of their own, so a file that is read whole is checked against the store's. A
    header may take 100 MB and an index 100 MiB. Types smaller than a byte are refused.

    Args:
        url: A URL of any store, a local path or a `UPath`. A name that ends in `.json` is the index of a
            sharded model, and may name only files inside its own folder.
        only: The names to fetch, as in `CheckpointManager.restore`. `"h.0"` selects all that start with
            `h.0.`.
        framework: `"numpy"`, `"torch"` or `"jax"`.
        **options: The options of `warmfs.filesystem`.
    """
    library = parse_one("framework", one_of(*LIBRARIES, *_SPELLINGS), framework)
    client, place, _ = locate(url, options)
    arguments = client, place.name, parse_only(only), _SPELLINGS.get(library, library)
    return loop.run(retry_read(lambda: blocking(_load, *arguments)))


class _Header:
    """A tensor of a type that we do not know is an error only when it is wanted."""

    def __init__(self, entry: Entry, data: bytes) -> None:
        self.data = data
        self.records = errors.parse_object(data[LENGTH_BYTES:])
        self.records.pop(manifest.METADATA_KEY, None)
        self._spans = {name: errors.dimensions(each, "data_offsets") for name, each in self.records.items()}
        end = 0
        for name, span in sorted(self._spans.items(), key=lambda item: item[1]):
            if len(span) != 2 or span[0] != end or span[1] < end:
                raise Malformed(f"the bytes of {brief(name)} do not follow those of the tensor before")
            end = span[1]
        self.entry = entry._replace(size=len(data) + end)
        if entry.known_size not in (None, self.entry.size):
            raise Malformed(f"it has {entry.size:,} bytes, and its header describes {self.entry.size:,}")

    def locate(self, name: str) -> tuple[int, Tensor]:
        """The tensor, with its offset in the file."""
        if name not in self.records:
            raise Malformed(f"it has no tensor {brief(name)}")
        code, (start, end) = errors.field(self.records[name], "dtype", str), self._spans[name]
        if code not in DTYPES_BY_CODE:
            raise Incompatible(f"{brief(name)} is of type {brief(code)}, which warmfs cannot read")
        tensor = Tensor(name, DTYPES_BY_CODE[code], errors.dimensions(self.records[name], "shape"))
        if tensor.size != end - start:
            raise Malformed(f"the shape of {brief(name)} does not fit its {end - start:,} bytes")
        return len(self.data) + start, tensor


def _load(client: Client, source: str, only: list[Any] | None, library: str) -> dict[str, Any]:
    headers: dict[str, _Header] = {}
    if client.naming.base_name(source).lower().endswith(".json"):
        file_of = _read_index(client, source)
    else:
        headers[source] = loop.run(_read_header(client, source))
        file_of = dict.fromkeys(headers[source].records, source)
    if (selection := select(file_of, only, repr(client.url(source)))) is not None:
        file_of = {key: name for key, name in file_of.items() if key in selection}
    others, at_once = sorted(set(file_of.values()) - headers.keys()), client.options.concurrency
    found = loop.run(gather(functools.partial(_read_header, client), others, at_once))
    headers.update(zip(others, found, strict=True))

    files = {name: File(name, header.entry.size, [], header.entry) for name, header in headers.items()}
    arrays = {}
    for key, name in file_of.items():
        with parsing(client.url(name), _SUBJECT):
            start, tensor = headers[name].locate(key)
            array, body = adapter_for(library).allocate(tensor.dtype.name, tensor.shape)
        arrays[key] = array, ArrayRef(tensor, library)
        files[name].blocks += blocks_of(start, tensor, manifest.BLOCK_BYTES, [body])
    for file in files.values():
        file.blocks.sort(key=lambda block: block.start)
    try:
        fetch(client, list(files.values()))
    except BadBlock as fault:
        raise errors.damaged(client.url(fault.name), f"Cannot read {fault.label}: {fault.cause}") from None
    loop.run(gather(lambda name: _verify(client, headers[name], files[name]), list(files), at_once))
    return {key: adapter_for(library).finish(array, stored) for key, (array, stored) in arrays.items()}


def _read_index(client: Client, index: str) -> dict[str, str]:
    """The name of the file that holds each tensor."""

    @functools.cache
    def resolve(relative: str) -> str:
        relative = relative.removeprefix("./")
        if _LEADS_OUT.search(relative) or not relative.isprintable():
            raise Malformed(f"{brief(relative)} is not a file inside the index's folder")
        return client.driver.name_beside(index, relative)

    with parsing(client.url(index), "The index"):
        _, data = read_document(client, index, _MAX_INDEX_BYTES)
        weights = errors.field(errors.parse_object(data), "weight_map", dict)
        return {key: resolve(errors.expect(name, str, "a file's name")) for key, name in weights.items()}


async def _read_header(client: Client, name: str) -> _Header:
    with parsing(client.url(name), _SUBJECT), await client.open_direct(name, [(0, _FIRST_BYTES)]) as reader:
        data = await reader.read(0, _FIRST_BYTES)
        if len(data) < LENGTH_BYTES:
            raise Malformed("it ends before its header does")
        size = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little")
        if size > LENGTH_BYTES + MAX_TABLE_BYTES:
            raise Malformed(f"its header would be larger than the limit of {MAX_TABLE_BYTES:,} bytes")
        if reader.entry.known_size is not None and size > reader.entry.size:
            raise Malformed("it ends before its header does")
        if size > len(data):
            data += await reader.read(len(data), size)
        return _Header(reader.entry, data[:size])


async def _verify(client: Client, header: _Header, file: File) -> None:
    """These files have no checksums of their own, but one that was read whole may have the store's."""
    pieces = [(0, memoryview(header.data))]
    for block in file.blocks:
        assert block.direct is not None
        assert block.direct.view is not None
        pieces.append((block.start, block.direct.view[block.offset :][: block.size]))
    if not header.entry.is_streamed and sum(len(data) for _, data in pieces) == file.size:
        with await client.open_direct(header.entry) as reader:
            await reader.verify(pieces)
