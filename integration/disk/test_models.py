"""Folders from `local_path`, as transformers and the ranks of a job use them."""

import contextlib
import multiprocessing
import os
import resource
from pathlib import Path

import pytest

import warmfs
from tests.helpers import MIB, WAIT, random_bytes, start_fork

pytestmark = pytest.mark.full


def test_from_pretrained_opens_a_sharded_model_and_its_tokenizer(tmp_path, monkeypatch):
    import tokenizers
    import transformers

    # The variable is read once, at import, so it would keep the later tests of this process offline too.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "warm": 1, "cache": 2}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    config = transformers.GPT2Config(vocab_size=3, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    saved = transformers.GPT2LMHeadModel(config).eval()
    saved.save_pretrained(tmp_path / "model", max_shard_size="8KB")
    (tmp_path / "model" / "pytorch_model.bin").write_bytes(bytes(MIB))
    fs, remote = warmfs.filesystem("memory", cache_dir=tmp_path / "cache"), f"/{tmp_path.name}"
    fs.put(f"{tmp_path}/model", remote, recursive=True)

    with fs.local_path(remote, exclude="*.bin") as folder:
        assert len(list(Path(folder).glob("*.safetensors"))) > 1
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer("warm cache", return_tensors="pt")["input_ids"]
    assert tokens.tolist() == [[1, 2]]
    assert model(tokens).logits.equal(saved(tokens).logits)
    assert fs.stats().bytes_fetched < MIB
    fs.rm(remote, recursive=True)


def test_the_ranks_of_a_machine_make_one_download(tmp_path):
    files = {
        f"{index}.bin": random_bytes(size, index) for index, size in enumerate([9 * MIB, 2 * MIB, *[99] * 30])
    }
    warmfs.filesystem("file").pipe({f"{tmp_path}/model/{name}": data for name, data in files.items()})
    context = multiprocessing.get_context("fork")
    together, fetched = context.Barrier(4), context.RawArray("q", 4)

    def rank(index):
        fs = warmfs.filesystem("file", cache_dir=tmp_path / "cache", cache_dir_bytes="16MiB")
        together.wait(WAIT)
        with fs.local_path(tmp_path / "model") as folder:
            together.wait(WAIT)
            assert {path.name: path.read_bytes() for path in Path(folder).iterdir()} == files
        fetched[index] = fs.stats().bytes_fetched

    for wait in [start_fork(lambda index=index: rank(index)) for index in range(4)]:
        wait()
    assert sum(fetched) == sum(map(len, files.values()))


@pytest.mark.parametrize("is_one_call", [True, False])
def test_a_thousand_files_are_held_with_256_descriptors(tmp_path, is_one_call):
    def hold():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        fs = warmfs.filesystem("memory", cache_dir=tmp_path)
        fs.pipe(files := {f"/set/{index}": b"%d" % index for index in range(1000)})
        with contextlib.ExitStack() as holding:
            held = [
                holding.enter_context(fs.local_path(name)) for name in (["/set"] if is_one_call else files)
            ]
            paths = [f"{held[0]}/{os.path.basename(name)}" for name in files] if is_one_call else held
            assert [Path(path).read_bytes() for path in paths] == list(files.values())

    start_fork(hold)()
