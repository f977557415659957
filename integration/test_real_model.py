"""distilbert/distilgpt2, from Hugging Face, to MinIO and back."""

import uuid

import fsspec
import pytest

import warmfs

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def torch():
    import torch  # Not at the top: `make test` collects this file without PyTorch.

    return torch


@pytest.fixture(scope="module")
def weights():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    return load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))


@pytest.fixture
def url(minio):
    url = f"warm+s3://{minio.name}/{uuid.uuid4().hex}"
    yield f"{url}/model.pt"
    warmfs.filesystem("s3", endpoint_url=minio.endpoint).rm(url, recursive=True)
    assert minio.pending_uploads() == []


def test_the_weights_come_back_equal_then_from_the_cache_until_it_expires(torch, weights, minio, url):
    clock = warmfs.FakeClock(0)
    options = {"endpoint_url": minio.endpoint, "clock": clock, "cache_max_age": 3600}
    fs = fsspec.filesystem("warm+s3", **options)
    with fsspec.open(url, "wb", **options) as file:
        torch.save(weights, file)
    size = fs.size(url)
    assert size > 300 * 2**20

    def load():
        before = fs.stats()
        with fsspec.open(url, "rb", **options) as file:
            loaded = torch.load(file)
        assert loaded.keys() == weights.keys()
        assert all(torch.equal(loaded[name], weights[name]) for name in weights)
        return fs.stats().bytes_fetched - before.bytes_fetched, fs.stats().requests - before.requests

    assert load()[0] == size
    assert load() == (0, 1)
    clock.set_now_seconds(3600)
    assert fs.stats().ram_bytes == size
    clock.set_now_seconds(3601)
    assert fs.stats().ram_bytes == 0


def test_the_weights_as_a_checkpoint_then_copied_by_the_store(torch, weights, minio, url):
    manager = warmfs.checkpoint.CheckpointManager(url, keep_last=1, endpoint_url=minio.endpoint)
    manager.save(1, weights)
    fs = warmfs.filesystem("s3", endpoint_url=minio.endpoint)
    before = fs.stats().bytes_uploaded
    manager.save(2, weights, wait=False)
    loaded = manager.restore()
    assert 0 < fs.stats().bytes_uploaded - before < 2**20
    assert list(loaded) == list(weights)
    assert all(torch.equal(loaded[name], weights[name]) for name in weights)


def test_the_model_goes_in_and_out(torch, minio, url, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype="bfloat16")
    tokens = torch.arange(9)[None]
    warmfs.checkpoint.save_safetensors(model, f"{url}/in", max_shard_size="100MB")
    manager = warmfs.checkpoint.CheckpointManager(f"{url}/run")
    manager.save(1, {"model": warmfs.checkpoint.load_safetensors(f"{url}/in", framework="torch")})
    manager.export(tmp_path, only="model", config=f"{url}/in", max_shard_size="100MB")
    opened, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert opened(tokens).logits.equal(model(tokens).logits)


def test_a_save_into_a_file_that_is_never_closed(torch, minio, url):
    fs = warmfs.filesystem("s3", endpoint_url=minio.endpoint)
    torch.save(torch.arange(3), fs.open(url, "wb"))
    with pytest.raises(AttributeError, match="local object"):
        torch.save([torch.ones(3), lambda: None], fs.open(url, "wb"))
    assert torch.load(fs.open(url)).tolist() == [0, 1, 2]
