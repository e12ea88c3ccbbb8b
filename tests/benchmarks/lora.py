"""LoRA on DistilGPT2, with a different text on each client, for `figures`.

The texts are three files of Debian's package `fortunes`. Only the adapters travel, also under
FedAvg. The model comes from huggingface.co.
"""

from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedahp_plugins as ahp
from fedahp_loop import Federation

MODEL, TEXTS = "distilbert/distilgpt2", ("literature", "science", "songs-poems")
ROUNDS, STEPS, BATCH, LENGTH, HELD_OUT = 10, 6, 4, 48, 40


def run(_name, seed, _folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = []
    for name in TEXTS:
        text = Path("/usr/share/games/fortunes", name).read_text(errors="replace")[:60_000]
        tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
        rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
        texts.append(rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))])
    torch.manual_seed(seed)
    lora = peft.LoraConfig(r=16, lora_alpha=32, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora)
    config = ahp.Config(seed=seed, num_rounds=ROUNDS, **options)
    federation = Federation(peft.get_peft_model_state_dict(model), config=config)

    def train(client, adapters):
        peft.set_peft_model_state_dict(model.train(), adapters)
        torch.manual_seed(1000 * seed + 10 * federation.server.run.round + client)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4)
        for rows in torch.randint(HELD_OUT, len(texts[client]), (STEPS, BATCH)):
            optimizer.zero_grad()
            model(texts[client][rows], labels=texts[client][rows]).loss.backward()
            optimizer.step()
        return peft.get_peft_model_state_dict(model), len(texts[client]), None

    for _ in range(ROUNDS):
        federation.round(range(len(texts)), train)
    peft.set_peft_model_state_dict(model.eval(), federation.finish())
    with torch.no_grad():
        losses = [float(model(text[:HELD_OUT], labels=text[:HELD_OUT]).loss) for text in texts]
    return sum(losses) / len(losses), federation.server.totals.saving
