"""What makes tensors a model that `from_pretrained` opens: their names, their ties, and the config."""

import json
import os
import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from warmfs.api import Location, driver_of, locate
from warmfs.checkpoint.arrays import Index
from warmfs.checkpoint.errors import Malformed, brief
from warmfs.checkpoint.manifest import METADATA_KEY, Dtype, Tensor
from warmfs.checkpoint.run.folder import read_document
from warmfs.checkpoint.safetensors.header import FLOAT4, WRITABLE, cast_type
from warmfs.checkpoint.state.encoder import key_text
from warmfs.checkpoint.state.tree import children_of
from warmfs.client import Client, WebDriver, WrappedDriver
from warmfs.options import MIB
from warmfs.runtime import loop
from warmfs.urls import is_universal_path, prefix_of

T = TypeVar("T")

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"  # PEFT's.
DOCUMENTS = (CONFIG, "generation_config.json", ADAPTER_CONFIG)
MAX_DOCUMENT_BYTES = 16 * MIB

_MAX_DEPTH = 64
# What torch.compile, activation checkpointing and FSDP put into names. They can wrap any layer.
_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_DATA_PARALLEL = "module."


class Weight(NamedTuple):
    tensor: Tensor  # As it is to be written.
    source: Any
    identity: Hashable  # Equal for tied weights.


def leaves(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each value that is no container, under its keys joined by dots."""
    if len(path) > _MAX_DEPTH:
        raise ValueError(f"The state is nested more than {_MAX_DEPTH} deep, or holds itself")
    if (children := children_of(tree)) is None:
        yield _WRAPPERS.sub("", ".".join(path)), tree
    for key, child in (children or {}).items():
        yield from leaves(child, (*path, key_text(key)))


def unwrapped(named: Sequence[tuple[str, T]]) -> dict[str, T]:
    """Without the prefix of `DistributedDataParallel`. A layer may be called so too, so all must have it."""
    while named and all(name.startswith(_DATA_PARALLEL) for name, _ in named):
        named = [(name.removeprefix(_DATA_PARALLEL), value) for name, value in named]
    found: dict[str, T] = {}
    for name, value in named:
        if name in found or name == METADATA_KEY:
            raise ValueError(f"Cannot write {brief(name)}, since that name is taken")
        found[name] = value
    return found


def tensor_for(name: str, dtype: str, shape: Index, cast: Dtype | None) -> Tensor:
    if dtype not in WRITABLE or (dtype == FLOAT4.name and not shape):
        raise ValueError(
            f"Cannot write {brief(name)}: safetensors has no tensors of type {brief(dtype)} {list(shape)}"
        )
    return Tensor(name, cast_type(WRITABLE[dtype], cast), shape)


def without_ties(
    weights: Sequence[Weight], documents: Mapping[str, bytes], declared: Collection[str] = ()
) -> list[Weight]:
    """Leave out the copies that transformers will tie again. Any other is written, so none is lost."""
    ties_head = CONFIG in documents and json.loads(documents[CONFIG]).get("tie_word_embeddings", True)

    def is_copy(weight: Weight) -> bool:
        name = weight.tensor.name
        return name in declared or (ties_head and f".{name}".endswith(".lm_head.weight"))

    originals = {weight.identity for weight in weights if not is_copy(weight)}
    return [weight for weight in weights if not (is_copy(weight) and weight.identity in originals)]


def read_config(config: Any, near: Client | None) -> dict[str, bytes]:
    """The documents of a user's `config`: a dict, a config of transformers, a file or a folder."""
    if config is None:
        return {}
    if isinstance(config, Mapping):
        return {CONFIG: _dumped(dict(config))}
    if hasattr(config, "to_json_string"):
        return {CONFIG: config.to_json_string().encode()}
    if not isinstance(config, str | os.PathLike) and not is_universal_path(config):
        raise TypeError(
            f"config takes a path, a URL, a dict or a model's config, not {type(config).__name__}"
        )
    client, place, _ = locate_near(config, near)
    return read_documents(client, place.name)


def read_documents(client: Client, name: str) -> dict[str, bytes]:
    names = {CONFIG: name}
    if (
        not name.partition("?")[0].endswith(".json")
        and client.limits.has_listings
        and loop.run(client.directory(name))
    ):
        names = {each: prefix_of(name) + each for each in DOCUMENTS}
        names = {
            each: full for each, full in names.items() if each == CONFIG or loop.run(client.exists(full))
        }
    try:
        return {each: read_document(client, full, MAX_DOCUMENT_BYTES)[1] for each, full in names.items()}
    except Malformed as reason:
        raise ValueError(f"The config at {client.url(name)!r} cannot be read: {reason}") from None


def prepared(documents: Mapping[str, bytes], cast: Dtype | None) -> dict[str, bytes]:
    """Checked, and with the type that `from_pretrained` is to give the weights."""

    def retyped(record: dict[str, Any]) -> dict[str, Any]:
        named = [key for key in ("dtype", "torch_dtype") if isinstance(record.get(key), str)]
        return record | dict.fromkeys(named, cast and cast.name) if "model_type" in record else record

    for name, data in documents.items():
        try:
            is_object = isinstance(json.loads(data), dict)
        except (ValueError, RecursionError):
            is_object = False
        if not is_object:
            raise ValueError(f"What is to be the model's {name} is not a JSON object")
    if cast and CONFIG in documents:
        return {**documents, CONFIG: _dumped(json.loads(documents[CONFIG], object_hook=retyped))}
    return dict(documents)


def locate_near(url: Any, near: Client | None, options: Mapping[str, Any] | None = None) -> Location:
    """Without options of its own, a URL of the same cloud and account gets those of `near`."""
    if near and not options and isinstance(url, str) and driver_of(url) is type(near.driver):
        given, is_cloud = near.driver.given, not isinstance(near.driver, WebDriver | WrappedDriver)
        if is_cloud and all(given.get(name) == value for name, value in near.driver.options_in(url).items()):
            return locate(url, given)
    return locate(url, options)


def _dumped(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, indent=2).encode() + b"\n"
