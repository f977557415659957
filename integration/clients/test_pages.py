"""The examples of the README and the guides. Those for other libraries are run beside their other tests."""

import io
import re
import signal
from pathlib import Path

import numpy
import pytest

from integration.clients import pages
from integration.clients.folders import Folder
from tests.helpers import run_python
from tools.fault_proxy import FaultProxy
from warmfs.checkpoint import CheckpointManager


@pytest.fixture
def bucket(surroundings, moto, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with FaultProxy(moto.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield Folder(moto, proxy, "warms3")


@pytest.fixture
def example(bucket):
    return lambda heading, **names: pages.run(heading, {"my-bucket": bucket.path}, **names)


@pytest.fixture
def shard(bucket):
    numpy.savez(file := io.BytesIO(), numbers=numpy.arange(3))
    bucket.put("data/train-0.npz", file.getvalue())
    return file.getvalue()


@pytest.fixture
def model():
    import torch

    torch.manual_seed(0)
    return torch.nn.Linear(4, 2)


def test_every_example_is_run():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert set(pages.recipes()) == set(re.findall(r'\b(?:recipe|example|pages\.run)\("([^"]+)"', tests))


@pytest.mark.full
def test_the_readme(example, model):
    assert example("warmfs", model=model)["weights"]["weight"].equal(model.weight)


def test_getting_started(example, bucket, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    example("Call warmfs directly")
    assert (tmp_path / "data/train-2.npz").read_bytes() == bucket.get("data/train-2.npz")
    assert example("Read files")["first"].tolist() == list(range(1000))


def test_reading_files(example, shard):
    names = example("Read files")
    assert (names["first"].tolist(), list(names["shards"].values())) == ([0, 1, 2], [shard])


@pytest.mark.full
@pytest.mark.usefixtures("shard")
def test_sharing_downloads(example):
    loader = example("Share downloads between workers")["loader"]
    loader.multiprocessing_context = "fork"  # A class from `exec` cannot be pickled.
    assert [batch.tolist() for batch in loader] == [[[0, 1, 2]]]
    assert loader.dataset.fs.stats().disk_bytes > 0


def test_resuming(example):
    example("Resume a training loop")
    names = example("Resume a training loop")
    assert (names["state"]["weights"].max(), names["checkpoints"].steps()) == (10, [9, 10])


def test_keeping_the_best(example):
    example("Resume a training loop")  # A reader runs the examples in order, in one bucket.
    assert example("Keep the best steps")["best"]["weights"].tolist() == [1] * 4


@pytest.mark.full
def test_saving_pytorch_state(example, model):
    import torch

    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    state = example("Save PyTorch state", model=model, optimizer=optimizer)["state"]
    assert state["model"]["weight"].equal(model.weight.bfloat16())
    assert state["optimizer"]["state"][0]["step"] == 1


@pytest.mark.full
def test_loading_onto_a_device(example, model):
    weights = example("Save from a GPU and load onto one", model=model, device="cpu")["weights"]
    assert weights["weight"].equal(model.weight)


@pytest.mark.full
def test_saving_jax_state(bucket):
    """In a process of its own, because JAX's threads make later forks unsafe."""
    script = f"""
import jax
from integration.clients import pages

params = pages.run("Save JAX state", {{"my-bucket": {bucket.path!r}}}, params=[jax.numpy.arange(3)])["params"]
print(isinstance(params[0], jax.Array), params[0].tolist())
"""
    result = run_python(script, JAX_PLATFORMS="cpu")
    assert result.stdout == "True [0, 1, 2]\n", result.stderr


def test_saving_on_preemption(example, bucket):
    def train_one_step(state):
        if state["step"] == 2:
            signal.raise_signal(signal.SIGTERM)
        state["step"] += 1

    with pytest.raises(SystemExit, match="143"):
        example("Save on preemption", state={"step": 0}, train_one_step=train_one_step)
    assert CheckpointManager(f"{bucket.url}/spot-run").restore(3) == {"step": 3}


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_saving_from_ranks(example, model):
    checkpoints = example("Save from several ranks", model=model)["checkpoints"]
    assert checkpoints.restore(100)["model.weight"].equal(model.weight)


@pytest.mark.full
def test_loading_safetensors(example, bucket, model):
    import safetensors.torch

    zeros = {name: 0 * tensor for name, tensor in model.state_dict().items()}
    bucket.put("model.safetensors", safetensors.torch.save(zeros))
    example("Load safetensors weights", model=model)
    assert not model.weight.any()


@pytest.mark.full
def test_mapping_a_file(example, bucket, model):
    import torch

    torch.save(model.state_dict(), file := io.BytesIO())
    bucket.put("model.pt", file.getvalue())
    assert example("Map a file into memory")["weights"]["weight"].equal(model.weight)


def test_following_a_run(example, bucket):
    class Served(Exception):
        pass

    def serve(model):
        raise Served(model)

    CheckpointManager(f"{bucket.url}/run").save(1, {"model": "first", "optimizer": "unused"})
    with pytest.raises(Served, match="first"):
        example("Follow a training run", serve=serve)


def test_opening_a_models_folder(example, capsys):
    example("Open a model's folder")
    assert capsys.readouterr().out == "['config.json']\n"


def test_working_offline(example, bucket, shard):
    example("Prefetch while you are online")
    bucket.proxy.reset()
    assert list(example("Read without the network")["shards"].values()) == [shard]
    assert bucket.proxy.requests == []


def test_switching_over(example, bucket):
    example("Switch over")
    assert bucket.get("note.txt") == b"hello"


def test_asyncio(example, bucket):
    example("asyncio")
    assert bucket.get("notes.txt") == b"hello" * 3


def test_watching_a_job(example, capsys, caplog):
    with caplog.at_level("INFO", "warmfs"):  # It puts the level back.
        example("Statistics")
    assert re.search(r"uploaded\n.* 5 B", capsys.readouterr().out)


def test_exporting_metrics(example, monkeypatch):
    monkeypatch.setattr("warmfs.metrics._exporters", exporters := {})
    monkeypatch.setattr("warmfs.runtime.stats.last_totals_go_to", [])
    example("OpenTelemetry")
    assert len(exporters) == 1
