"""Models in and out, beside PyTorch, JAX, transformers and the safetensors library."""

import json

import pytest

from tests.helpers import run_python
from warmfs.checkpoint import CheckpointManager, load_safetensors, save_safetensors
from warmfs.checkpoint.safetensors.header import WRITABLE

pytestmark = pytest.mark.full


@pytest.fixture
def model(torch):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes)
    )


def assert_equal(torch, found, expected):
    def described(tensors):
        return {
            key: (t.dtype, t.shape, t.contiguous().view(torch.uint8).tolist()) for key, t in tensors.items()
        }

    assert described(found) == described(expected)


def assert_opens_as(torch, folder, model):
    import transformers

    opened, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_equal(torch, opened.state_dict(), model.state_dict())
    assert opened.lm_head.weight is opened.model.embed_tokens.weight
    assert "lm_head.weight" not in load_safetensors(folder)
    return opened


def test_every_type_both_ways(torch, tmp_path):
    from safetensors.torch import load_file, save_file

    state = {
        name: torch.randint(2, (3, 16), dtype=torch.uint8).view(getattr(torch, name)) for name in WRITABLE
    }
    save_file(state, tmp_path / "theirs.safetensors")
    assert_equal(torch, load_safetensors(tmp_path, framework="torch"), state)
    shares = load_safetensors(tmp_path, device="cpu", split={"*": 1}, rank=1, world_size=2)
    assert_equal(torch, shares, {name: tensor.chunk(2, 1)[1] for name, tensor in state.items()})
    save_safetensors(state, tmp_path / "saved.safetensors")
    (run := CheckpointManager(tmp_path / "run")).save(1, state)
    run.export(tmp_path / "exported.safetensors")
    for name in ("saved", "exported"):
        assert_equal(torch, load_file(tmp_path / f"{name}.safetensors"), state)


def test_casts_round_as_pytorch_does(torch, tmp_path):
    state = {"w": torch.randn(50, 30).T, "n": torch.arange(3)}
    expected = state | {"w": state["w"].bfloat16()}
    save_safetensors(state, whole := tmp_path / "a.safetensors")
    assert_equal(torch, load_safetensors(whole, dtype=torch.bfloat16), expected)
    save_safetensors(state, whole, dtype=torch.bfloat16)
    assert_equal(torch, load_safetensors(whole, framework="pt"), expected)


def test_a_wrapped_model_opens_with_from_pretrained(torch, model, tmp_path):
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path)
    assert load_safetensors(tmp_path, device="cpu")["model.norm.weight"].equal(model.model.norm.weight)
    model.model.norm.weight.data += 1
    save_safetensors(
        torch.nn.DataParallel(torch.compile(model, backend="eager")),
        tmp_path,
        dtype="bf16",
        max_shard_size=1000,
    )
    assert assert_opens_as(torch, tmp_path, model.bfloat16()).generation_config.max_new_tokens == 7
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


def test_an_export_needs_no_pytorch(torch, model, tmp_path):
    state = {"model": torch.compile(model, backend="eager").state_dict(), "rng": torch.get_rng_state()}
    CheckpointManager(tmp_path / "run").save(
        1, state, metadata={"config.json": model.config.to_json_string()}
    )
    script = "import sys; sys.modules['torch'] = None; from warmfs.cli.main import main; main()"
    result = run_python(
        script, "checkpoint", "export", tmp_path / "run", tmp_path / "out", "--dtype", "float32"
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert_opens_as(torch, tmp_path / "out", model)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_step_of_dcp_is_exported(torch, model, tmp_path):
    from torch.distributed import checkpoint as dcp

    run = CheckpointManager(tmp_path / "run")
    dcp.save(
        {"app": {"model": model.state_dict(), "epoch": 1}}, storage_writer=run.dcp_writer(1), no_dist=True
    )
    run.export(tmp_path / "out", only="app.model", config=model.config)
    assert_opens_as(torch, tmp_path / "out", model)


def test_jax_arrays_that_are_sharded_by_columns(tmp_path):
    script = """
    import sys, jax, numpy as np
    from warmfs.checkpoint import CheckpointManager, load_safetensors, manifest, save_safetensors
    from warmfs.checkpoint.safetensors import export

    manifest.BLOCK_BYTES, export.BATCH_BYTES = 64, 200
    whole, folder = np.arange(480, dtype=np.float32).reshape(6, 8, 10), sys.argv[1]
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    sharding = jax.NamedSharding(mesh, jax.P(None, "a", "b"))
    state = {"dense": {"kernel": jax.device_put(whole, sharding)}}
    (run := CheckpointManager(f"{folder}/run")).save(1, state)
    run.export(f"{folder}/a.safetensors", dtype="float16")
    save_safetensors(state, f"{folder}/b.safetensors")
    for name in "ab":
        (found,) = load_safetensors(f"{folder}/{name}.safetensors", device=sharding, dtype="float32").values()
        assert found.sharding == sharding and np.array_equal(found, whole)
    """
    result = run_python(script, tmp_path, JAX_NUM_CPU_DEVICES="4")
    assert result.returncode == 0, result.stderr
