"""The examples of docs/guides/models.md."""

import pytest

from integration.clients.test_pages import bucket, example  # noqa: F401


@pytest.mark.full
def test_models_in_and_out(example, bucket):  # noqa: F811
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
    example("Write a model", model=model)
    example("Load a model", model=model)
    share = example("Load one rank's share")["share"]
    attention = model.model.layers[0].self_attn
    assert share["model.layers.0.self_attn.o_proj.weight"].float().equal(attention.o_proj.weight[:, 4:])
    example("Export a step", model=model)
    assert b'"model_type": "llama"' in bucket.get("release/config.json")
