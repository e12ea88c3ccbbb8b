"""`fedahp check`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

import torch
from rich.filesize import decimal
from rich.table import Table
from torch import nn

import fedahp_plugins as ahp
from fedahp_plugins.lab import models
from fedahp_plugins.lab.commands.flags import add_flags, given, positive
from fedahp_plugins.lab.display import console
from fedahp_plugins.policies.trend_pruning import least_width, prune_once

_TRIAL_ROUNDS = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="module:function, giving a model or (model, example_inputs)")
    parser.add_argument("--input", help="one example's shape, such as 3,32,32")
    parser.add_argument("--cohort", type=positive, default=10, help="clients in each round")
    add_flags(parser, ahp.Config, "the method (docs/options.md)", "log", "checkpoint")


def main(arguments: Namespace) -> None:
    model, inputs = _model_and_inputs(arguments.model, arguments.input)
    server = ahp.Server(model, inputs, ahp.Config(**given(arguments, ahp.Config)))
    run = server.run
    before, widths = run.report(), {name: len(kept) for name, kept in run.kept.items()}
    first, later, upload = _message_sizes(server, arguments.cohort)
    stages = {"now": before}
    for count in 1, 2, 3:
        if prune_once(run):
            stages[f"after prune {count}"] = run.report()
    run.narrow({name: least_width(run, name) for name in widths})
    stages[f"at rho_total={server.config.rho_total}"] = run.report()

    table = Table("shrinks", "channels", "at least", "tensors that follow")
    for name, kept in run.kept.items():
        group = run.channels.groups[name]
        keys = {member.key for member in group.members}
        table.add_row(
            name, str(widths[name] * group.parts), str(len(kept) * group.parts), str(len(keys))
        )
    console.print(table if widths else "No layer can shrink. The codec works all the same.")
    for name, reason in run.channels.left_whole.items():
        console.print(f"{name} is left whole: {reason}", soft_wrap=True)
    lines = [
        "\nEach prune waits for the score to level off, and the guard stops them if it suffers:",
        *(
            f"  {stage}: {size.parameters:,} parameters"
            + (f", {size.flops:,} FLOPs" if size.flops else "")
            for stage, size in stages.items()
        ),
        f"  not counted: {', '.join(run.flops.uncounted) or 'nothing'}",
        f"Messages before any prune, for random updates in a cohort of {arguments.cohort}:",
        f"  float32, each way: {decimal(4 * sum(s.size for s in run.layout.select({}).values()))}",
        f"  a client's first download: {decimal(first)}",
        f"  its download in round {_TRIAL_ROUNDS}: {decimal(later)} (later ones are smaller)",
        f"  an upload: {decimal(upload)}",
    ]
    console.print("\n".join(lines), soft_wrap=True)


def _model_and_inputs(name: str, shape: str | None) -> tuple[nn.Module, Any]:
    built = models.build(name)
    if isinstance(built, tuple) and len(built) == 2:
        return built
    try:
        return built, (torch.randn(2, *map(int, str(shape).lower().replace("x", ",").split(","))),)
    except (ValueError, RuntimeError):
        raise ahp.ConfigError(
            "We need an example to trace the model. Give its shape, as in --input 3,32,32, or "
            "let your function return (model, example_inputs)."
        ) from None


def _message_sizes(server: ahp.Server, cohort: int) -> tuple[int, int, int]:
    client, downloads, upload = ahp.Client(0, server.config.plugins), [], b""
    for _ in range(_TRIAL_ROUNDS):
        server.begin_round(range(cohort))
        download = server.send(0)
        downloads.append(len(download))
        state = client.receive(download)
        for slot in client.layout.with_role("trained"):
            state[slot.name].add_(torch.randn(slot.shape), alpha=1e-3)
        upload = client.send(state, num_examples=1)
        server.receive(0, upload)
        server.end_round()
    return downloads[0], downloads[-1], len(upload)
