"""`save_safetensors` and `export`, read back by the safetensors library, and over older models."""

import contextlib
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tests.checkpoint.states import assert_same
from tests.helpers import KIB
from warmfs.checkpoint import CheckpointManager, DamagedCheckpointError, load_safetensors, save_safetensors
from warmfs.checkpoint.safetensors import export
from warmfs.stores import memory

RANKS = Path(__file__).parent.parent / "format-1/ranks"
WEIGHTS = {
    "a.bias": np.arange(3, dtype=np.uint8),
    "a.weight": np.arange(3000, dtype=np.float32).reshape(30, 100).T,
    "b.empty": np.zeros((0, 4), np.float64),
    "b.scale": np.array(0.1),
}
CONFIG = {
    "model_type": "toy",
    "dtype": "float32",
    "text_config": {"model_type": "", "torch_dtype": "float32"},
}


@pytest.fixture
def url(root):
    return f"memory:/{root}/out"


@pytest.fixture
def files(fs, root):
    return lambda: {name.rpartition("/")[2]: fs.cat(name) for name in fs.find(f"{root}/out")}


@pytest.fixture
def tensors(files):
    def read():
        shards = [safetensors.numpy.load(data) for name, data in files().items() if name.endswith("tensors")]
        return dict(sorted(item for shard in shards for item in shard.items()))

    return read


def plain(state, dtype=None):
    return {
        key: np.array(each, dtype if each.dtype.kind == "f" else None, order="C")
        for key, each in state.items()
    }


def test_one_file(tmp_path):
    save_safetensors(
        {"a": {"bias": WEIGHTS["a.bias"]}}, path := tmp_path / "new/w.safetensors", metadata={"é": "1"}
    )
    assert list(path.parent.iterdir()) == [path]
    with safetensors.safe_open(path, "np") as file:
        assert (file.keys(), file.metadata()) == (["a.bias"], {"format": "pt", "é": "1"})


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_sharded_folder(url, files, tensors, dtype):
    save_safetensors(WEIGHTS, url, max_shard_size="1KB", config=CONFIG, dtype=dtype)
    assert_same(tensors(), expected := plain(WEIGHTS, dtype))
    assert_same(load_safetensors(url), expected)
    index, config = (json.loads(files()[name]) for name in ("model.safetensors.index.json", "config.json"))
    assert index["metadata"] == {"total_size": sum(each.nbytes for each in expected.values())}
    assert index["weight_map"]["a.weight"] == "model-00002-of-00003.safetensors"
    assert config["dtype"] == config["text_config"]["torch_dtype"] == (dtype or "float32")


@pytest.mark.parametrize(
    ("config", "kept"),
    [
        ({}, "copy embed"),
        (None, "copy embed lm_head.weight"),
        ({"tie_word_embeddings": False}, "copy embed lm_head.weight"),
    ],
)
def test_a_tied_weight_is_left_out_only_if_it_will_be_tied_again(url, tensors, manager, caplog, config, kept):
    state = dict.fromkeys(["lm_head.weight", "embed", "copy"], np.ones(3))
    save_safetensors(state, url, config=config)
    assert list(tensors()) == kept.split()
    manager.save(1, state)
    manager.export(url, config=config)
    assert list(tensors()) == kept.split()
    assert caplog.text.count("has no config.json") == 2 * (config is None)


@pytest.mark.parametrize(("old_size", "new_size"), [(8, 8), (8, 16), (8, 99), (99, 8), (99, 99)])
def test_a_replacement_that_is_cut_short_anywhere_is_never_a_mix(
    url, files, fs, monkeypatch, old_size, new_size
):
    def save(value, size):
        save_safetensors(
            {name: np.array(value) for name in "abc"}, url, max_shard_size=size, config={"v": value}
        )

    def failing(method):
        def call(*arguments):
            if (left.pop() if left else "cut") == "cut":
                raise ConnectionError("cut")
            return method(*arguments)

        return call

    fs.pipe(f"{url}/model-card.safetensors", b"another's")
    for allowed in range(20):
        save(1, old_size)
        left = [None] * allowed
        with monkeypatch.context() as patch, contextlib.suppress(ConnectionError):
            for name in ("_write", "delete"):
                patch.setattr(memory.MemoryStore, name, failing(getattr(memory.MemoryStore, name)))
            save(2, new_size)
            break
        if {"model.safetensors", "model.safetensors.index.json"} & files().keys():
            assert [int(each) for each in load_safetensors(url).values()] == [
                json.loads(files()["config.json"])["v"]
            ] * 3
    assert [int(each) for each in load_safetensors(url).values()] == [2, 2, 2]
    assert len(files()) == 2 + {8: 4, 16: 3, 99: 1}[new_size]


@pytest.mark.parametrize(
    ("state", "arguments", "message"),
    [
        ({"a": 1}, {}, "'a': it is of type int"),
        ({"a": np.ones(1, np.complex128)}, {}, "no tensors of type 'complex128'"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, {}, "name is taken"),
        ("s3://b/swapped", {}, "a module or a dict and then a URL"),
        ({}, {"metadata": {"step": 1}}, "must all be str"),
        ({}, {"max_shard_size": "big"}, "max_shard_size"),
        ({}, {"config": __file__}, "not a JSON object"),
    ],
)
def test_bad_input_changes_nothing(url, files, state, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        save_safetensors(state, url, **arguments)
    assert files() == {}


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_an_export_in_many_batches(url, manager, small_pieces, monkeypatch, dtype):
    monkeypatch.setattr(export, "BATCH_BYTES", 2 * KIB)
    wrapped = {f"module._orig_mod.{key}": each for key, each in WEIGHTS.items()}
    manager.save(1, {"model": wrapped, "models": np.ones(1), "epoch": 3}, wait=False)
    assert manager.export(url, only="model/", dtype=dtype) == 1
    found = dict(sorted(load_safetensors(url).items()))
    assert_same(found, plain(WEIGHTS, dtype and ml_dtypes.bfloat16))
    with pytest.raises(ValueError, match=r"no tensors under 'modle'; it has some under \['model'"):
        manager.export(url, only="modle")


def test_an_export_brings_the_steps_config(url, files, tensors, manager):
    texts = {"config.json": json.dumps(CONFIG), "generation_config.json": "{}"}
    manager.save(1, {"model": WEIGHTS, "optimizer": [np.ones(2)]}, metadata=texts | {"git": "abc"})
    manager.export(url)
    assert list(tensors()) == list(WEIGHTS)
    assert {name: data.decode() for name, data in files().items() if name != "model.safetensors"} == texts


def test_an_adapter_is_exported_under_the_names_of_peft(url, files, tensors, manager, caplog):
    manager.save(1, {"model": WEIGHTS, "optimizer": [np.ones(2)]}, metadata={"adapter_config.json": "{}"})
    manager.export(url)
    assert list(files()) == ["adapter_config.json", "adapter_model.safetensors"]
    assert (list(tensors()), caplog.text) == (list(WEIGHTS), "")


def test_an_export_joins_the_chunks_of_ranks(url, tensors, monkeypatch):
    monkeypatch.setattr(export, "BATCH_BYTES", 8)
    CheckpointManager(RANKS).export(url, only="model")
    assert_same(tensors()["weight"], np.arange(15, dtype=np.float32).reshape(3, 5))


def test_an_old_models_shards_go_whatever_their_names(url, fs, files):
    index = {"weight_map": {"a": "part-1.safetensors", "b": "notes.txt"}}
    fs.pipe(
        {
            f"{url}/{name}": json.dumps(index).encode()
            for name in ["model.safetensors.index.json", *index["weight_map"].values()]
        }
    )
    with fs.transaction:
        save_safetensors(WEIGHTS, url, config={})
    assert list(files()) == ["config.json", "model.safetensors", "notes.txt"]


def test_a_damaged_step_leaves_the_old_model_as_it_was(url, files, fs, root, manager):
    manager.save(1, WEIGHTS)
    manager.export(url, config=CONFIG, max_shard_size=KIB)
    before, (shard,) = files(), fs.glob(f"{root}/step-*/shard-*")
    fs.pipe(shard, fs.cat(shard)[:-1] + b"x")
    for size in (KIB, 12_010, None):
        with pytest.raises(DamagedCheckpointError, match=r"a\.bias"):
            manager.export(url, config={}, max_shard_size=size)
        assert files() == before
