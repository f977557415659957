"""States to save, and what it means for one to come back exactly."""

import dataclasses
import json
import sys
from collections import deque

import numpy as np
import xxhash


def state_of(step, *, frozen=True):
    """Several shards' worth with `small_pieces`, of which most never changes."""
    base = np.random.default_rng(0 if frozen else step).random((3, 1500))
    return {"step": step, "base": list(base), "head": np.full(300, step, np.int64)}


def assert_same(found, expected, path="state"):
    assert type(found) is type(expected), path
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if isinstance(expected, dict):
        assert_same(list(found), list(expected), path)
        assert_same(getattr(found, "_metadata", None), getattr(expected, "_metadata", None), path)
        for key in expected:
            assert_same(found[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple | deque):
        assert len(found) == len(expected), path
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}/{index}")
    elif dataclasses.is_dataclass(expected):
        for name in (each.name for each in dataclasses.fields(expected)):
            assert_same(getattr(found, name), getattr(expected, name), f"{path}/{name}")
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        assert found.tobytes() == expected.tobytes(), path
    elif torch and isinstance(expected, torch.Tensor):
        described = [(each.dtype, each.shape, each.requires_grad) for each in (found, expected)]
        assert described[0] == described[1], path
        assert _bytes_of(torch, found) == _bytes_of(torch, expected), path
    elif jax and isinstance(expected, jax.Array):
        assert found.dtype == expected.dtype, path
        is_key = jax.dtypes.issubdtype(expected.dtype, jax.dtypes.prng_key)
        assert_same(*(np.asarray(jax.random.key_data(x) if is_key else x) for x in (found, expected)), path)
    elif isinstance(expected, float | complex):
        assert repr(found) == repr(expected), path
    else:
        assert found == expected, path


def _bytes_of(torch, tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def folder(root, step):
    return f"{root}/step-{step:08}"


def shards(fs, root, step):
    return sorted(name for name in fs.find(folder(root, step)) if name.endswith(".safetensors"))


def shard_with(fs, root, step, tensor):
    listed = json.loads(fs.cat(f"{folder(root, step)}/manifest.json"))["shards"]
    (name,) = (shard["name"] for shard in listed if any(each["name"] == tensor for each in shard["tensors"]))
    return f"{folder(root, step)}/{name}"


def flip(fs, name, offset):
    data = bytearray(fs.cat(name))
    data[offset] ^= 1
    fs.pipe(name, data)


def sealed(record, inserted=None):
    """A manifest's bytes, with the checksum that the format asks for. `inserted` replaces a value of "@"."""
    text = json.dumps(record, separators=(",", ":"))
    text = text.replace('"@"', inserted) if inserted else text
    opening, mark, rest = text.partition('"checksum":"')
    checked = rest[32:] if record.get("version") == 1 else opening + mark + rest[32:]
    return (opening + mark + xxhash.xxh3_128_hexdigest(checked.encode()) + rest[32:]).encode()


def assert_tidy(fs, root, steps):
    """Under the root lie those steps' own files, and at most notices besides."""
    expected = set()
    for step in steps:
        name = f"{folder(root, step)}/manifest.json"
        expected |= {name, *(f"{folder(root, step)}/{s['name']}" for s in json.loads(fs.cat(name))["shards"])}
    assert {name for name in fs.find(root) if "/.warmfs-cleared-" not in name} == expected
