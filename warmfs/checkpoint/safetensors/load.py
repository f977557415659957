"""`load_safetensors`, which reads anyone's safetensors file or sharded model by parallel ranges.

It finds the model, reads the headers of the shards that it needs, and allocates every array. One `fetch` then
fills them all. Each header fixes the version of its file, and a load starts over if any is replaced.
"""

import contextlib
import errno
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from warmfs.api import locate
from warmfs.checkpoint import errors, manifest
from warmfs.checkpoint.arrays import Body, Index, adapter_for, library_of_device
from warmfs.checkpoint.errors import DamagedCheckpointError, Malformed, brief, parsing
from warmfs.checkpoint.fetch import MAX_GAP, BadBlock, Block, File, fetch
from warmfs.checkpoint.manifest import Dtype, Tensor
from warmfs.checkpoint.run.folder import read_document
from warmfs.checkpoint.safetensors import folders
from warmfs.checkpoint.safetensors.header import FLOAT4, Header, Stored, cast_type, header_size, parse_cast
from warmfs.checkpoint.safetensors.slices import Rule, Slicer
from warmfs.checkpoint.state.encoder import parse_only, select
from warmfs.checkpoint.state.tree import LIBRARIES, ArrayRef
from warmfs.client import Client, Entry, Place, WholeCheck, is_changed, retry_read
from warmfs.errors import MISSING, is_refusal, object_changed, os_error
from warmfs.options import KIB, MIB, one_of, parse_flag, parse_one, parse_text, size_text
from warmfs.runtime import loop
from warmfs.runtime.parallel import blocking, gather
from warmfs.urls import prefix_of

_SUBJECT = "The safetensors file"
_FIRST_BYTES = 64 * KIB  # Most headers fit, and then cost one request.
_MAX_HEADERS_BYTES = 192 * MIB  # Of all of a model's shards.
_SPELLINGS = {"np": "numpy", "pt": "torch", "pytorch": "torch", "flax": "jax"}  # safetensors' own.


@loop.signal_safe
def load_safetensors(
    url: Any,
    only: Any = None,
    *,
    framework: str | None = None,
    device: Any = None,
    dtype: Any = None,
    variant: str | None = None,
    split: Rule = None,
    rank: int | None = None,
    world_size: int | None = None,
    slices: Rule = None,
    exact: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Read anyone's safetensors model by parallel ranges, and return its tensors by name.

    Such files have no checksums of their own, so a file that is read whole is checked against the store's.

    Every type of safetensors can be read. `F4` gives PyTorch's `float4_e2m1fn_x2`, whose last dimension is
    half the file's. In NumPy and JAX it gives the same bytes as `uint8`, as the `F6` types do everywhere.

    A slice of rows costs exactly its own bytes. A slice of columns is a piece of every row, and a gap of up
    to 256 KiB between two pieces is read through, since another request would cost more. So is such a gap
    between the tensors of `only`, if nothing is sliced. Each file also costs its header, or its first 64 KiB.

    A header may have 32 MiB and 250,000 tensors of up to 64 dimensions, and describe 1 TiB. An index may have
    64 MiB and 1,000,000 tensors, and its shards 192 MiB of headers. More raises `DamagedCheckpointError`.

    Args:
        url: A model's folder, its index, whose name ends in `.json`, or one file. In a folder, the names of
            transformers, diffusers and PEFT are looked for, and then the only index or file of any name. An
            index may name only files inside its own folder.
        only: The names to fetch, as in `CheckpointManager.restore`. `"h.0"` selects all that start with
            `h.0.`.
        framework: `"numpy"`, `"torch"` or `"jax"`. The default is the library of `device` or `dtype`, PyTorch
            for a device's name, and otherwise NumPy.
        device: Where to put the tensors, such as `"cuda:1"`. They pass through bounded host memory.
        dtype: `"float16"`, `"bfloat16"`, `"float32"` or `"float64"`, or such a type of any library. Tensors
            of those four types are cast to it as they arrive.
        variant: Which of a folder's models to read, such as `"fp16"`.
        split: The dimension along which the ranks share each tensor: 0 for rows, 1 for columns, or None for a
            whole tensor. Give a dict by name or by pattern with `*`, in which the first match counts, or a
            function of the name and the shape. Shares are rounded up, as in `torch.chunk`, so the last ones
            may be smaller or empty. A key that matches no tensor raises `KeyError`.
        rank: Whose share to fetch, from 0.
        world_size: The number of shares.
        slices: Like `split`, but each value is the part to fetch, such as `numpy.s_[:, 0:64]`. If both apply,
            that part is split.
        exact: Read through no gap. A slice of columns then takes a request for each row.
        **options: The options of `warmfs.filesystem`.
    """
    if framework is None:
        framework = (
            library_of_device(device) or library_of_device(dtype) or ("numpy" if device is None else "torch")
        )
    library = parse_one("framework", one_of(*LIBRARIES, *_SPELLINGS), framework)
    library = _SPELLINGS.get(library, library)
    slicer = Slicer(split, rank, world_size, slices)
    gap = 0 if parse_one("exact", parse_flag, exact) else MAX_GAP
    target = adapter_for(library).parse_device(device)
    request = _Request(parse_only(only), library, target, parse_cast(dtype), slicer, gap)
    variant = parse_one("variant", parse_text, variant).lstrip(".") if variant else None
    client, place, _ = locate(url, options)
    return loop.run(retry_read(lambda: blocking(lambda: request.load(_Model(client, place, variant)))))


class _Shard(NamedTuple):
    entry: Entry
    header: Header


class _Model:
    """The files of a model, as they are now."""

    def __init__(self, client: Client, place: Place, variant: str | None) -> None:
        self.client = client
        self.homes: dict[str, str] = {}  # The name of the file that holds each tensor.
        self.shards: dict[str, _Shard] = {}
        self._index: Entry | None = None
        self._room = _MAX_HEADERS_BYTES
        self.url = client.url(place.name)
        is_named = client.naming.base_name(place.name).lower().endswith((".json", folders.EXTENSION))
        if is_named and variant and not place.has_slash:
            raise ValueError(f"{self.url!r} names a file; for a variant, name its folder")
        if is_named and not place.has_slash:
            self._open(place.name)
        elif not (client.limits.has_listings and self._open_listed(place.name, variant)):
            self._open_guessed(place, variant)

    def read_headers(self, names: Collection[str]) -> None:
        async def read(name: str) -> None:
            try:
                self.shards[name] = await self._read_header(name)
            except FileNotFoundError as error:
                await self.check_index()
                raise os_error(
                    errno.ENOENT, error.filename, "The model's index names this missing file"
                ) from None

        loop.run(gather(read, sorted(set(names) - self.shards.keys()), self.client.options.concurrency))

    async def check_index(self) -> None:
        """A writer takes the old index away first. If that is still there, these are its shards."""
        if self._index and self.client.limits.has_listings:
            current = None
            with contextlib.suppress(FileNotFoundError):
                current = await self.client.stat(self._index.name)
            if is_changed(self._index.version, current):
                raise object_changed(self.url, "The model was replaced while it was being read")

    def _open(self, name: str) -> None:
        client = self.client
        if client.naming.base_name(name).lower().endswith(".json"):
            with parsing(client.url(name), "The index"):
                self._index, data = read_document(client, name, folders.MAX_INDEX_BYTES)
                homes = folders.parse_index(data)
            files = {each: client.driver.name_beside(name, each) for each in set(homes.values())}
            self.homes = {key: files[each] for key, each in homes.items()}
        else:
            self.shards[name] = loop.run(self._read_header(name))
            self.homes = dict.fromkeys(self.shards[name].header.tensors, name)

    def _open_listed(self, folder: str, variant: str | None) -> bool:
        """False if it is no folder, or may not be listed."""
        prefix = prefix_of(folder)
        try:
            entries = [entry for entry in loop.run(self.client.list_prefix(prefix)) if entry.name != folder]
        except OSError as error:
            if not (isinstance(error, MISSING) or is_refusal(error)):
                raise
            return False
        files = {entry.name[len(prefix) :] for entry in entries if not entry.is_directory}
        inner = [entry.name[len(prefix) :] for entry in entries if entry.is_directory]
        try:
            self._open(prefix + folders.choose(files, inner, variant) if entries else folder)
        except (folders.NoModel, IsADirectoryError) as reason:
            cause = reason if isinstance(reason, folders.NoModel) else "It is empty"
            raise os_error(errno.ENOENT, self.url, f"This folder holds no one model. {cause}") from None
        return True

    def _open_guessed(self, place: Place, variant: str | None) -> None:
        """Without a listing, a refusal may only mean "not found", and a folder may answer with a page."""
        path, mark, query = place.name.partition("?") if "://" in place.name else (place.name, "", "")
        beside, usual = f"{path.rstrip('/')}/_{mark}{query}", folders.usual_names(variant)
        as_file = [] if place.has_slash or path.endswith("/") or variant else [place.name]
        first: OSError | None = None
        for name in [*as_file, *(self.client.driver.name_beside(beside, each) for each in usual)]:
            try:
                self._open(name)
                return
            except (*MISSING, IsADirectoryError):
                pass
            except (PermissionError, DamagedCheckpointError) as error:
                if not (is_refusal(error) or name in as_file):
                    raise
                first = first or error
        raise first or os_error(
            errno.ENOENT, self.url, f"There is no such file, nor a folder with {usual[0]} or its like"
        )

    async def _read_header(self, name: str) -> _Shard:
        client = self.client
        with (
            parsing(client.url(name), _SUBJECT),
            await client.open_direct(name, [(0, _FIRST_BYTES)]) as reader,
        ):
            data = await reader.read(0, _FIRST_BYTES)
            size, known_size = header_size(data), reader.entry.known_size
            self._room -= size
            if self._room < 0:
                raise Malformed(
                    f"the model's headers are larger than the limit of {_MAX_HEADERS_BYTES // MIB} MiB"
                )
            if len(data) < size <= (known_size or size):
                data += await reader.read(len(data), size)
            if len(data) < size:
                raise Malformed("it ends before its header does")
            header = Header(data[:size])
            if known_size not in (None, header.file_size):
                raise Malformed(f"it has {known_size:,} bytes, and its header describes {header.file_size:,}")
            return _Shard(reader.entry._replace(size=header.file_size), header)


class _Request(NamedTuple):
    only: list[Any] | None
    library: str
    device: Any
    cast: Dtype | None
    slicer: Slicer
    max_gap: int

    def load(self, model: _Model) -> dict[str, Any]:
        client, homes, adapter = model.client, model.homes, adapter_for(self.library)
        self.slicer.check_names(homes)
        if (selection := select(homes, self.only, repr(model.url))) is not None:
            homes = {key: name for key, name in homes.items() if key in selection}
        model.read_headers(homes.values())
        files = {name: File(name, shard.entry.size, [], shard.entry) for name, shard in model.shards.items()}
        arrays = {}
        for key, name in homes.items():
            with parsing(client.url(name), _SUBJECT):
                arrays[key] = self._allocate(model.shards[name].header.locate(key), files[name], client)
        for file in files.values():
            file.blocks.sort(key=lambda block: block.start)
        _fetch_checked(model, list(files.values()), 0 if self.slicer.has_rules else self.max_gap)
        return {key: adapter.finish(filled, stored) for key, (filled, stored) in arrays.items()}

    def _allocate(self, stored: Stored, file: File, client: Client) -> tuple[Any, ArrayRef]:
        """Adds the blocks that will fill it to the file's."""
        (start, tensor), adapter = stored, adapter_for(self.library)
        if tensor.dtype.code == FLOAT4.code and self.library == "torch":
            tensor = tensor._replace(dtype=FLOAT4)
        box = self.slicer.box(tensor)
        wanted = Tensor(tensor.name, cast_type(tensor.dtype, self.cast), box.shape)
        try:
            filled, body = adapter.allocate(wanted.dtype.name, wanted.shape, self.device)
        except (MemoryError, RuntimeError, OSError) as error:
            if self.device is not None:  # Programs look for their own library's error.
                raise
            cause = f"There is no memory for the {size_text(wanted.size)} of {brief(tensor.name)}"
            raise os_error(errno.ENOMEM, client.url(file.name), cause) from error
        spans, skipped = list(box.spans(tensor, self.max_gap)), 0
        if wanted.dtype == tensor.dtype and len(spans) == 1 and spans[0][1] - spans[0][0] == wanted.size:
            skipped = spans[0][0]  # These bytes are the array's own, and go straight into it.
        elif spans:
            body = adapter.window(filled, ArrayRef(tensor, self.library), box.corner)
        for offset, size in _cut(spans):
            file.blocks.append(Block(tensor.name, start + offset, size, None, [body], offset - skipped))
        return filled, ArrayRef(wanted, self.library)


class _Tap(Body):
    """Shows a block, as it arrives, to the check of its whole file."""

    def __init__(self, check: WholeCheck, block: Block, turn: Index) -> None:
        self.size = block.size
        self._check, self._start, self._turn = check, block.start, turn

    def read(self, offset: int, target: memoryview) -> None:
        raise NotImplementedError

    def write(self, offset: int, data: memoryview) -> None:
        loop.run(self._check.add(self._start, data, may_wait=bool(self._turn)))

    def turn(self, offset: int) -> Index:
        return self._turn


def _fetch_checked(model: _Model, files: list[File], max_gap: int) -> None:
    """A CRC takes blocks in any order. For a hash, those that do not stay in memory wait for their turn."""
    client, checks = model.client, []
    for number, file in enumerate(files):
        entry, header = model.shards[file.name]
        if not entry.is_streamed and len(header.data) + sum(block.size for block in file.blocks) == file.size:
            check, stay = client.whole_check(entry), all(block.direct for block in file.blocks)
            checks.append((check, memoryview(header.data), file.blocks if stay else []))
            file.blocks = [
                block._replace(
                    bodies=[*block.bodies, _Tap(check, block, () if stay else (-1, number, block.start))]
                )
                for block in file.blocks
            ]

    async def begin() -> None:
        await client.each(lambda each: each[0].add(0, each[1]), checks)
        await model.check_index()

    async def conclude(check: WholeCheck, header: memoryview, blocks: list[Block]) -> None:
        for block in blocks if check.is_lacking else ():
            assert block.bodies[0].view is not None
            await check.add(block.start, block.bodies[0].view[block.offset :][: block.size])
        await check.conclude()

    try:
        client.workers.both(lambda: loop.run(begin()), lambda: fetch(client, files, max_gap=max_gap))
    except BadBlock as fault:
        raise errors.damaged(client.url(fault.name), f"Cannot read {fault.label}: {fault.cause}") from None
    loop.run(client.each(lambda each: conclude(*each), checks))


def _cut(spans: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """The offset and size of each block."""
    for start, end in spans:
        for offset in range(start, end, manifest.BLOCK_BYTES):
            yield offset, min(manifest.BLOCK_BYTES, end - offset)
