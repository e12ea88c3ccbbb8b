"""The nodes teach a language model the Python reference, which comes with Python."""

from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH, HELD_OUT_TOPICS, HELD_OUT_ROWS = 4, 8, 16


def get_model(config):
    rank = config["lora-rank"]
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(config["model-name"]), lora)
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def load(config, node=None):
    """Rows of tokens: of a node's own topics, or of held-out ones."""
    names = sorted(topics)
    held_out = names[:: len(names) // HELD_OUT_TOPICS]
    if node is not None:
        others = [name for name in names if name not in held_out]
        names = others[node["partition-id"] :: node["num-partitions"]]
    text = " ".join(" ".join(topics[n].split()) for n in (held_out if node is None else names))
    tokenizer = AutoTokenizer.from_pretrained(config["model-name"])
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    return tokens.unfold(0, config["sequence-length"], config["sequence-length"])


def fit(model, rows, config):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=config["learning-rate"])
    model.train()
    for batch in torch.randperm(len(rows)).split(BATCH)[: config["local-steps"]]:
        tokens = rows[batch].to(model.device)
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
    return loss.item()


@torch.no_grad()
def held_out_loss(model, rows):
    tokens = rows[:: len(rows) // HELD_OUT_ROWS][:HELD_OUT_ROWS].to(model.device)
    return model.eval()(input_ids=tokens, labels=tokens).loss.item()
