"""The guide to `Trainer`. integration/checkpoint kills and resumes one."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.full


def test_a_step_of_the_trainer_exports_as_a_model(recipe, warm_folder):
    import torch
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2))
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}]
    args = TrainingArguments("out", max_steps=2, use_cpu=True, report_to=[], disable_tqdm=True)
    recipe("Train with Hugging Face", trainer=Trainer(model, args, train_dataset=data))

    command = ["checkpoint", "export", f"{warm_folder.url}/trainer-run", "my-model", "--only", "model"]
    result = subprocess.run([sys.executable, "-m", "warmfs", *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    exported = AutoModelForCausalLM.from_pretrained("my-model").state_dict()
    assert [name for name, tensor in model.state_dict().items() if not exported[name].equal(tensor)] == []
