"""The table of docs/models.md: `python -m tests.benchmarks.models`."""

import torch

import fedahp_plugins as ahp
from tests.structure.zoo import ZOO

if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, build in ZOO.items():
        server = ahp.Server(*build(), ahp.Config(prune_frozen="lora" in name))
        before = server.run.report()
        server.prune(0.3)
        after, channels = server.run.report(), server.run.channels
        print(
            f"| `{name}` | {len(channels.groups)} | {len(channels.left_whole)} | "
            f"{before.parameters:,} → {after.parameters:,} | {before.flops:,} → {after.flops:,} |",
            flush=True,
        )
