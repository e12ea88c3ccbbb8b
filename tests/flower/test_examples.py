"""The LoRA and JAX apps under real Flower. The language model is a tiny one, made here."""

import json
import re

import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from tests.flower.cluster import EXAMPLES, SuperLink, offline

NODES, ROUNDS = 2, 3


def save_tiny_model(directory):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(directory)


def run(link, directory, app, options):
    """The metrics of each round."""
    log = directory / f"{app}.jsonl"
    config = options | {"num-server-rounds": ROUNDS, "fedahp-log": str(log)}
    output = link.start_run(EXAMPLES / app, config, simulated_nodes=NODES).wait(600)
    assert log.exists(), output
    records = [json.loads(line) for line in log.read_text().splitlines()]
    rounds = [record for record in records if record["record"] == "round"]
    assert [record["uploads"] for record in rounds] == [NODES] * ROUNDS, output
    assert rounds[-1]["bytes_up"] + rounds[-1]["bytes_down"] < rounds[-1]["bytes_float32"] / 2
    assert not re.search("left out|Traceback", output), output
    return [record["metrics"] for record in rounds]


def test_the_lora_and_jax_apps(tmp_path):
    save_tiny_model(tmp_path / "tiny")
    adapter, weights = tmp_path / "adapter", tmp_path / "final.npz"
    tiny = {"model-name": str(tmp_path / "tiny"), "learning-rate": 0.01, "save-path": str(adapter)}
    with offline(tmp_path) as net:
        link = SuperLink(net, simulation=True)
        lora = run(link, tmp_path, "flower-lora", tiny)
        jax = run(link, tmp_path, "flower-jax", {"save-path": str(weights)})
    assert lora[-1]["eval_loss"] < lora[0]["eval_loss"] - 0.05
    assert all(tensor.any() for tensor in load_file(adapter / "adapter_model.safetensors").values())
    assert jax[-1]["accuracy"] > 0.8
    assert np.load(weights)["arr_0"].shape == (64, 256)
