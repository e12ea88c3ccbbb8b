"""A pruned Hugging Face model goes through save_pretrained and from_pretrained."""

import peft
import pytest
import torch
import transformers

import fedahp_plugins as ahp
from tests.structure import zoo


def llama():
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config), {"input_ids": zoo.tokens()}


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def pruned(model, inputs, **options):
    server = ahp.Server(model, inputs, ahp.Config(method="fedavg", **options))
    assert server.prune(0.5)
    return server


def assert_same_logits(first, second, inputs):
    torch.testing.assert_close(first.eval()(**inputs).logits, second.eval()(**inputs).logits)


@pytest.mark.parametrize(
    ("build", "fields"),
    [
        (zoo.bert, {"intermediate_size": 128, "num_attention_heads": 4}),
        (zoo.gpt2, {"n_inner": 128, "n_head": 4}),
        (llama, {"intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}),
    ],
)
def test_the_config_gets_the_widths_that_it_can_say_and_the_rest_is_padded(build, fields, tmp_path):
    model, inputs = build()
    server = pruned(model, inputs)
    assert sum(group.heads for group in server.run.channels.groups.values()) == 2
    ahp.copy_model(server.model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert {name: getattr(loaded.config, name) for name in fields} == fields
    assert_same_logits(loaded, server.model, inputs)
    assert size(type(model)(model.config)) == size(model) > size(loaded)


def test_uneven_widths_are_padded(tmp_path):
    model, inputs = zoo.bert()
    server = ahp.Server(model, inputs, ahp.Config(method="fedavg"))
    assert server.run.narrow({"bert.encoder.layer.0.intermediate.dense": 40})
    server.model.save_pretrained(tmp_path)
    assert_same_logits(type(model).from_pretrained(tmp_path), server.model, inputs)


def test_a_model_that_only_loaded_the_weights_saves_them_or_says_why_not(tmp_path):
    model, inputs = llama()
    ahp.load_state_dict(model, pruned(model, inputs).model.state_dict())
    model.save_pretrained(tmp_path)
    assert_same_logits(type(model).from_pretrained(tmp_path), model, inputs)
    model, inputs = zoo.bert()
    ahp.load_state_dict(model, pruned(model, inputs).model.state_dict())
    with pytest.raises(ahp.ModelError, match="finish"):
        model.save_pretrained(tmp_path)


def test_pruned_adapters_load_onto_the_original_model(tmp_path):
    base, inputs = llama()
    lora = peft.LoraConfig(r=8, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(ahp.copy_model(base), lora)
    small = pruned(model, inputs).model
    small.save_pretrained(tmp_path / "adapters")
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapters"), small, inputs)

    small = pruned(model, inputs, prune_frozen=True).model
    with pytest.raises(ahp.ModelError, match="merge_and_unload"):
        small.save_pretrained(tmp_path / "adapters")
    merged = ahp.copy_model(small).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    loaded = type(base).from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(loaded(**inputs).logits, small.eval()(**inputs).logits)
