"""`save_safetensors`, which writes a module or a state dict as a model, straight from its tensors."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from warmfs.api import locate
from warmfs.checkpoint.arrays import Unsupported, adapter_for, library_of
from warmfs.checkpoint.arrays import numpy as numpy_adapter
from warmfs.checkpoint.errors import brief
from warmfs.checkpoint.manifest import Dtype
from warmfs.checkpoint.safetensors import weights
from warmfs.checkpoint.safetensors.header import parse_cast
from warmfs.checkpoint.safetensors.weights import CONFIG, DOCUMENTS, Weight
from warmfs.checkpoint.safetensors.write import ModelWriter
from warmfs.options import MIB
from warmfs.runtime import loop
from warmfs.runtime.buffers import allocate, as_bytes

_PIECE_BYTES = 8 * MIB


@loop.signal_safe
def save_safetensors(
    model: Any,
    url: Any,
    *,
    dtype: Any = None,
    config: Any = None,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    **options: Any,
) -> None:
    """Write a model as safetensors files that `from_pretrained` and `load_safetensors` open.

    The tensors are streamed from where they are, on any device. Until every byte has been sent, a model that
    is there already stays as it is. Its files are then replaced or deleted, and the index is written last, so
    the folder never loads as a mix of the two. Other files stay.

    Names lose what `DistributedDataParallel`, `torch.compile`, FSDP and activation checkpointing add to them.
    A tied weight is left out if the config makes transformers tie it again, and is otherwise written twice.

    Args:
        model: A module, or a dict of NumPy's, PyTorch's or JAX's arrays. Nested keys are joined by dots.
        url: A folder, or one file if the name ends in `.safetensors`.
        dtype: `"float16"`, `"bfloat16"`, `"float32"` or `"float64"`, to which tensors of those four types are
            cast. The config then names it too.
        config: What to write as `config.json`: a dict, a config of transformers, or the path or URL of such a
            file or of a model's folder. A model of transformers brings its own into a folder, along with its
            `generation_config.json`. A folder that is left without one logs a warning.
        max_shard_size: The most bytes of tensors in a file, such as `"2GB"`. The default is 5 GB. A larger
            tensor has a file to itself.
        metadata: Texts for each file's header, beside `"format": "pt"`.
        **options: The options of `warmfs.filesystem`.
    """
    state = model.state_dict() if hasattr(model, "state_dict") else model
    if not isinstance(state, Mapping):
        raise TypeError(
            f"save_safetensors takes a module or a dict and then a URL, not {type(model).__name__}"
        )
    cast, target = parse_cast(dtype), locate(url, options)
    writer = ModelWriter(target.client, target.place, max_shard_size, metadata)
    found = [
        _weight(name, value, cast) for name, value in weights.unwrapped([*weights.leaves(state)]).items()
    ]
    pretrained = _pretrained_in(model)
    own = _documents_of(pretrained) if pretrained else {}
    given = weights.read_config(config, target.client)
    documents = weights.prepared(own | given, cast)
    found = weights.without_ties(found, documents, getattr(pretrained, "all_tied_weights_keys", ()))
    writer.write(found, _stream, documents if writer.is_folder or given else {})


def _weight(name: str, value: Any, cast: Dtype | None) -> Weight:
    try:
        if not (library := library_of(value)):
            raise Unsupported(f"of type {type(value).__qualname__}, and safetensors holds only tensors")
        array = adapter_for(library).describe(value)
        if array.chunks and any(chunk.body.holders for chunk in array.chunks.values()):
            raise Unsupported("spread over other processes; save a step, and export that")
    except Unsupported as reason:
        raise TypeError(f"Cannot write {brief(name)}: it is {reason}") from None
    tensor = weights.tensor_for(name, array.dtype, array.shape, cast)
    return Weight(tensor, (value, array), (library, array.identity))


def _stream(some: Sequence[Weight]) -> Iterator[memoryview]:
    scratch = allocate(_PIECE_BYTES, huge_pages=True)
    for tensor, (value, array), _ in some:
        body = numpy_adapter.describe(np.asarray(value)).body if array.chunks else array.body
        for offset in range(0, body.size, _PIECE_BYTES):
            if body.view is None:
                body.read(offset, data := scratch[: body.size - offset])
            else:
                data = body.view[offset : offset + _PIECE_BYTES]
            if tensor.dtype.name != array.dtype:
                elements = np.frombuffer(data, numpy_adapter.parse_dtype(array.dtype))
                data = as_bytes(elements.astype(numpy_adapter.parse_dtype(tensor.dtype.name)).view(np.uint8))
            yield data


def _pretrained_in(model: Any) -> Any:
    """The model of transformers that this is or wraps, or None."""
    if not (modeling := sys.modules.get("transformers.modeling_utils")):
        return None
    while model is not None and not isinstance(model, modeling.PreTrainedModel):
        model = getattr(model, "_orig_mod" if hasattr(model, "_orig_mod") else "module", None)
    return model


def _documents_of(model: Any) -> dict[str, bytes]:
    """As `save_pretrained` writes them. FSDP puts its name before that of the class."""
    facts = {
        "architectures": [type(model).__name__.removeprefix("FSDP")],
        "dtype": str(model.dtype).removeprefix("torch."),
    }
    texts = {CONFIG: json.dumps(json.loads(model.config.to_json_string()) | facts, indent=2) + "\n"}
    if model.can_generate() and model.generation_config is not None:
        texts[DOCUMENTS[1]] = model.generation_config.to_json_string()
    return {name: text.encode() for name, text in texts.items()}
