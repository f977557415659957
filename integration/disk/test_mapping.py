"""The libraries that need a real path."""

import pytest

import warmfs

pytestmark = pytest.mark.full


def test_torch_and_safetensors_map_a_local_path(tmp_path):
    import safetensors.torch
    import torch

    fs = warmfs.filesystem("memory", cache_dir=tmp_path)
    root, state = f"/{tmp_path.name}", {"weight": torch.arange(600_000.0)}
    fs.pipe(f"{root}/model.safetensors", safetensors.torch.save(state))
    with fs.open(f"{root}/model.pt", "wb") as file:
        torch.save(state, file)
    with fs.local_path(f"{root}/model.pt") as path:
        mapped = torch.load(path, mmap=True)
    with fs.local_path(f"{root}/model.safetensors") as path:
        loaded = safetensors.torch.load_file(path)
    assert mapped["weight"].equal(state["weight"])
    assert loaded["weight"].equal(state["weight"])
    mapped["weight"] += 1  # Training on it must not reach the cached file.
    with fs.local_path(f"{root}/model.pt") as path:
        assert torch.load(path)["weight"].equal(state["weight"])
    assert fs.stats().bytes_fetched == fs.du(root)
    fs.rm(root, recursive=True)
