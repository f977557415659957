"""A model's folder, as transformers, diffusers and PEFT lay it out: the names in it, and the index.

A model is one file, such as `model.safetensors`, or shards such as `model-00001-of-00002.safetensors` with an
index that gives each tensor's shard. A variant, such as fp16, has its name before the last extension.
"""

import json
import re
from collections.abc import Collection, Mapping

from warmfs.checkpoint import errors
from warmfs.checkpoint.errors import Malformed, brief
from warmfs.checkpoint.safetensors.header import parse_document
from warmfs.options import MIB

EXTENSION = ".safetensors"
MAX_INDEX_BYTES = 64 * MIB
MAX_INDEXED_TENSORS = 1_000_000

_MAX_SHARDS = 99_999
_STEMS = ("model", "diffusion_pytorch_model", "adapter_model")
_INDEX = re.compile(r"\.safetensors(\.[^.]+)?\.index(\.[^.]+)?\.json\Z")
_ONE_OF_SEVERAL = re.compile(r"-[0-9]+-of-(?!0*1\b)[0-9]+\b")
_LEADS_OUT = re.compile(r"(^|/)\.{0,2}(/|$)|[\\:]")


class NoModel(Exception):
    """Says why no file of a folder is the model."""


def usual_names(variant: str | None) -> list[str]:
    """Where a model starts, in the order in which `from_pretrained` looks."""
    mark, names = f".{variant}" if variant else "", []
    for stem in _STEMS:
        single, indexes = f"{stem}{mark}{EXTENSION}", [f"{stem}{EXTENSION}.index{mark}.json"]
        indexes += [f"{stem}{EXTENSION}{mark}.index.json"] if variant else []  # As diffusers once wrote it.
        names += [single, *indexes] if stem == "model" else [*indexes, single]
    return names


def choose(files: Collection[str], folders: Collection[str], variant: str | None) -> str:
    """The model's index or its one file, among a folder's base names."""
    if usual := next((name for name in usual_names(variant) if name in files), None):
        return usual
    ours = sorted(
        name for name in files if not name.startswith(".") and (not variant or f".{variant}." in name)
    )
    weights = [name for name in ours if name.endswith(EXTENSION)]
    indexes = list(filter(_INDEX.search, ours))
    if not indexes and (shard := next(filter(_ONE_OF_SEVERAL.search, weights), None)):
        raise NoModel(
            f"It has shards such as {brief(shard)} but no index, so it may not have been written in full"
        )
    if len(found := indexes or weights) == 1:
        return found[0]
    if found:
        raise NoModel(f"It has several models, so name a file or a variant: {brief(found)}")
    missing = (
        f"It has no safetensors file of the variant {brief(variant)}"
        if variant
        else "It has no safetensors file"
    )
    raise NoModel(missing + (f"; its folders are {brief(sorted(folders))}" if folders else ""))


def parse_index(data: bytes) -> dict[str, str]:
    """Each tensor's file, relative to the index's folder."""
    homes = errors.field(parse_document(data), "weight_map", dict)
    if len(homes) > MAX_INDEXED_TENSORS:
        raise Malformed(f"it has more than the limit of {MAX_INDEXED_TENSORS:,} tensors")
    files = {errors.expect(name, str, "a file's name") for name in homes.values()}
    if len(files) > _MAX_SHARDS:
        raise Malformed(f"it names more than the limit of {_MAX_SHARDS:,} files")
    relative = {name: name.removeprefix("./") for name in files}
    for name in relative.values():
        if _LEADS_OUT.search(name) or not name.isprintable():
            raise Malformed(f"{brief(name)} is not a file inside the index's folder")
    return {key: relative[name] for key, name in homes.items()}


def build_index(homes: Mapping[str, str], total_size: int) -> bytes:
    return (
        json.dumps({"metadata": {"total_size": total_size}, "weight_map": homes}, indent=2).encode() + b"\n"
    )


def index_name(stem: str) -> str:
    return f"{stem}{EXTENSION}.index.json"


def file_names(stem: str, count: int) -> list[str]:
    if count > _MAX_SHARDS:
        raise ValueError(f"The model would have more than {_MAX_SHARDS:,} shards; raise max_shard_size")
    if count == 1:
        return [stem + EXTENSION]
    return [f"{stem}-{number:05}-of-{count:05}{EXTENSION}" for number in range(1, count + 1)]


def is_shard_of(stem: str, name: str) -> bool:
    return re.fullmatch(rf"{re.escape(stem)}-[0-9]{{5}}-of-[0-9]{{5,6}}\.safetensors", name) is not None
