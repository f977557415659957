"""The manifest, whose arrival commits a step, as docs/checkpoint-format.md specifies it.

It lists the shards and their tensors, and holds the state as a tree of JSON nodes. `tree` parses those.
"""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from warmfs.checkpoint import errors
from warmfs.checkpoint.errors import Incompatible, Malformed, brief, count, dimensions, expect, field
from warmfs.checkpoint.state import limits
from warmfs.checkpoint.state.tree import TreeParser, float_node, version_of
from warmfs.options import MIB

FORMAT = "warmfs-checkpoint"
VERSION = 2  # The newest. A manifest that needs nothing of it is written as version 1.
BLOCK_BYTES = 4 * MIB  # How much of a tensor one checksum covers.
MAX_BYTES = 256 * MIB
ATTEMPT = "([0-9a-f]{24}(?:r[0-9a-f]{8})?)"
SHARD_NAME = re.compile(rf"shard-{ATTEMPT}-[0-9]{{5,9}}\.safetensors")

# A safetensors file starts with a header: the length of a JSON table of its tensors, and then the table.
LENGTH_BYTES = 8
MAX_TABLE_BYTES = 100_000_000  # The safetensors library's own limit.
METADATA_KEY = "__metadata__"

_TREES = ("state", "dcp")
_TREES_AS_TEXT = "trees"
_MAX_BLOCK_BYTES = 64 * MIB
_OPENINGS = {each: f'{{"format":"{FORMAT}","version":{each},"checksum":"'.encode() for each in (1, VERSION)}
_CHECKSUM_AT = len(_OPENINGS[1])
_CHECKED_FROM = _CHECKSUM_AT + 32


class Dtype(NamedTuple):
    code: str  # As in safetensors.
    name: str  # As in NumPy and PyTorch.
    size: int


_DTYPES = [
    Dtype("BOOL", "bool", 1),
    *(Dtype(f"U{bits}", f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)),
    *(Dtype(f"I{bits}", f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)),
    *(Dtype(f"F{bits}", f"float{bits}", bits // 8) for bits in (16, 32, 64)),
    Dtype("BF16", "bfloat16", 2),
    Dtype("C64", "complex64", 8),
    Dtype("F8_E4M3", "float8_e4m3fn", 1),
    Dtype("F8_E4M3FNUZ", "float8_e4m3fnuz", 1),
    Dtype("F8_E5M2", "float8_e5m2", 1),
    Dtype("F8_E5M2FNUZ", "float8_e5m2fnuz", 1),
    Dtype("F8_E8M0", "float8_e8m0fnu", 1),
]
DTYPES_BY_CODE = {dtype.code: dtype for dtype in _DTYPES}
DTYPES_BY_NAME = {dtype.name: dtype for dtype in _DTYPES}
BYTE = DTYPES_BY_CODE["U8"]


class Tensor(NamedTuple):
    """One entry of a safetensors file."""

    name: str
    dtype: Dtype
    shape: tuple[int, ...]
    checksums: tuple[str, ...] = ()  # One for each block of its bytes.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.size


class Shard(NamedTuple):
    name: str
    header_size: int
    header_checksum: str
    tensors: tuple[Tensor, ...]
    version: str = ""  # The store's, when the step was committed. Only that one is known to be sound.

    @property
    def size(self) -> int:
        return self.header_size + sum(tensor.size for tensor in self.tensors)

    def with_offsets(self) -> Iterator[tuple[int, Tensor]]:
        starts = itertools.accumulate((tensor.size for tensor in self.tensors), initial=self.header_size)
        return zip(starts, self.tensors, strict=False)


class Manifest(NamedTuple):
    attempt: str
    step: int
    metrics: dict[str, float]
    block_size: int
    shards: list[Shard]
    tensors: dict[str, Tensor]
    state: Any
    dcp: dict[str, Any] | None
    supersedes: frozenset[str]  # The attempts of the steps that a rewind drops.
    metadata: dict[str, str]


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def build_manifest(
    attempt: str, step: int, metrics: Mapping[str, float], shards: Sequence[Shard], more: Mapping[str, Any]
) -> bytes:
    """`more` has the node of "state", or what `prepare_trees` made of it, and any of the optional fields."""
    trees = more.get(_TREES_AS_TEXT) or _dumps({name: more[name] for name in _TREES if name in more})
    fields = {
        "attempt": attempt,
        "step": step,
        "metrics": {name: float_node(value) for name, value in metrics.items()},
        "block_size": BLOCK_BYTES,
        **{name: value for name, value in more.items() if name not in (*_TREES, _TREES_AS_TEXT)},
        "shards": list(map(_shard_record, shards)),
    }
    version, checked = version_of(trees), f'",{_dumps(fields)[1:-1]},{trees[1:]}'.encode()
    advice = "keep long lists and texts in arrays or bytes"
    if _CHECKED_FROM + len(checked) > MAX_BYTES:
        raise ValueError(f"The manifest would be larger than the limit of {MAX_BYTES // MIB} MiB; {advice}")
    data = _OPENINGS[version] + _seal(version, checked) + checked
    try:
        limits.check_json(data)
        _check_counts(len(shards), sum(len(shard.tensors) for shard in shards))
    except limits.TooLarge as reason:
        raise ValueError(f"The manifest cannot be saved: {reason}; {advice}") from None
    return data


def prepare_trees(tensors: Sequence[Tensor], trees: Mapping[str, Any]) -> dict[str, Any]:
    """Write the nodes out once, and raise now, before any upload, if the manifest would pass a limit."""
    prepared = {_TREES_AS_TEXT: _dumps(trees)}
    hashed = [each._replace(checksums=("0" * 32,) * -(-each.size // BLOCK_BYTES)) for each in tensors]
    build_manifest("", 0, {}, [Shard("", 0, "", tuple(hashed))], prepared)
    return prepared


def looks_like_manifest(data: bytes) -> bool:
    return FORMAT.encode() in data[:_CHECKED_FROM]


def parse_manifest(data: bytes) -> Manifest:
    checked = data[_CHECKED_FROM:].rstrip()
    sealed_as = next(
        (each for each in _OPENINGS if data.startswith(_seal(each, checked), _CHECKSUM_AT)), None
    )
    del checked
    try:
        with limits.pausing_collector(len(data) > MIB):
            return _parse(data, sealed_as)
    except limits.TooLarge:  # Only a sound manifest, or one of a later format, is worth lifting a limit for.
        is_later = looks_like_manifest(data) and not data.startswith(tuple(_OPENINGS.values()))
        if data.startswith(_OPENINGS[sealed_as]) if sealed_as else is_later:
            raise
        raise Malformed("it does not match its own checksum") from None


def _dumps(record: Mapping[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":"), allow_nan=False, check_circular=False)


def _seal(version: int, checked: bytes) -> bytes:
    """The manifest's own checksum. From version 2 on, it covers the version too."""
    hasher = xxhash.xxh3_128(_OPENINGS[version] if version > 1 else b"")
    hasher.update(checked)
    return hasher.hexdigest().encode()


def _check_counts(shards: int, tensors: int) -> None:
    limits.check(shards, limits.MAX_SHARDS, "shards")
    limits.check(tensors, limits.MAX_TENSORS, "tensors")


def _parse(data: bytes, sealed_as: int | None) -> Manifest:
    """`sealed_as` is the version whose checksum fits, if any does."""
    limits.check_json(data)
    record = errors.parse_object(data)
    if record.get("format") != FORMAT:
        raise Malformed("it is not a warmfs checkpoint's")
    version = count(record.get("version"), "'version'")
    if sealed_as and version != sealed_as:
        raise Malformed(f"it was written with format version {sealed_as}, which has turned into {version}")
    if version > VERSION:
        raise Incompatible(
            f"it has format version {version}, and this release reads {VERSION}; upgrade warmfs"
        )
    if "state" not in record:
        raise Malformed("it has no 'state'")
    block_size = count(record.get("block_size"), "'block_size'")
    if not 0 < block_size <= _MAX_BLOCK_BYTES or block_size % errors.MAX_ELEMENT_BYTES:
        raise Malformed("'block_size' is out of range")
    if not re.fullmatch(ATTEMPT, attempt := field(record, "attempt", str)):
        raise Malformed(f"{brief(attempt)} is not an attempt's name")
    records = field(record, "shards", list)
    _check_counts(len(records), sum(len(field(each, "tensors", list)) for each in records))
    shards = [_parse_shard(each, block_size) for each in records]
    tensors = {tensor.name: tensor for shard in shards for tensor in shard.tensors}
    if len(tensors) != sum(len(shard.tensors) for shard in shards):
        raise Malformed("two tensors have one name")
    parse = TreeParser(tensors).parse
    nodes = field(record, "metrics", dict)
    step = count(record.get("step"), "'step'")
    metrics = {name: expect(parse(node), float, f"metric {brief(name)}") for name, node in nodes.items()}
    state = parse(record["state"])
    dcp = expect(parse(record["dcp"]), dict, "'dcp'") if "dcp" in record else None
    listed = expect(record.get("supersedes", []), list, "'supersedes'")
    supersedes = frozenset(expect(each, str, "an attempt") for each in listed)
    texts = expect(record.get("metadata", {}), dict, "'metadata'")
    metadata = {name: field(texts, name, str) for name in texts}
    if not (sealed_as and data.startswith(_OPENINGS[sealed_as])):  # Last: other faults have better messages.
        raise Malformed("it does not match its own checksum")
    return Manifest(attempt, step, metrics, block_size, shards, tensors, state, dcp, supersedes, metadata)


def _shard_record(shard: Shard) -> dict[str, Any]:
    tensors = [tensor._asdict() | {"dtype": tensor.dtype.code} for tensor in shard.tensors]
    return {"name": shard.name, "size": shard.size} | shard._asdict() | {"tensors": tensors}


def _parse_shard(record: object, block_size: int) -> Shard:
    if not SHARD_NAME.fullmatch(name := field(record, "name", str)):
        raise Malformed(f"{brief(name)} is not the name of a shard, and may lie outside the step's folder")
    shard = Shard(
        name,
        count(field(record, "header_size", int), "'header_size'"),
        field(record, "header_checksum", str),
        tuple(_parse_tensor(each, block_size) for each in field(record, "tensors", list)),
        field(record, "version", str),
    )
    if not LENGTH_BYTES < shard.header_size <= LENGTH_BYTES + MAX_TABLE_BYTES:
        raise Malformed(f"the size of the header of {name} is out of range")
    if shard.size != field(record, "size", int):
        raise Malformed(f"the size of {name} is not that of its header and tensors")
    return shard


def _parse_tensor(record: object, block_size: int) -> Tensor:
    name, code = field(record, "name", str), field(record, "dtype", str)
    if code not in DTYPES_BY_CODE:
        raise Malformed(f"{brief(name)} has the unknown type {brief(code)}")
    checksums = tuple(expect(each, str, "a checksum") for each in field(record, "checksums", list))
    tensor = Tensor(name, DTYPES_BY_CODE[code], dimensions(record, "shape"), checksums)
    if len(checksums) != math.ceil(tensor.size / block_size):
        raise Malformed(f"the shape of {brief(name)} does not fit its checksums")
    return tensor
