"""`fedahp check`."""

from __future__ import annotations

import math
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
from fedahp_plugins.policies.allocation import least_widths
from fedahp_plugins.policies.target_pruning import cut_to_target, cutting_rounds, nearest_target
from fedahp_plugins.policies.trend_pruning import steps

_TRIAL_ROUNDS = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="module:function, giving a model or (model, example_inputs)")
    parser.add_argument("--input", help="one example's shape, such as 3,32,32")
    parser.add_argument("--cohort", type=positive, default=10, help="clients in each round")
    add_flags(parser, ahp.Config, "the method (docs/options.md)", "log", "checkpoint")


def main(arguments: Namespace) -> None:
    model, inputs = _model_and_inputs(arguments.model, arguments.input)
    config = ahp.Config(**given(arguments, ahp.Config))
    # First without the target, so that one that is refused comes with its reasons.
    server = ahp.Server(model, inputs, config.replace(target_flops=None, target_parameters=None))
    run, stages = server.run, {"now": server.run.report()}
    _print_groups(run)
    _print_messages(server, arguments.cohort)
    if config.has_target:
        run = ahp.Server(model, inputs, config).run
        cut_to_target(run)
        stages["at the target"] = run.report()
        last = cutting_rounds(config.num_rounds)[-1]
        console.print(f"\nThe target is reached after round {last}:")
    else:
        for count in 1, 2, 3:
            if run.narrow(next(steps(run), {})):
                stages[f"after prune {count}"] = run.report()
        run.narrow(least_widths(run, config.rho_total))
        stages[f"at rho_total={config.rho_total}"] = run.report()
        console.print("\nWithout a target, a prune is made only if the score does not suffer:")
    for stage, size in stages.items():
        flops = f", {size.flops:,} FLOPs" if size.flops else ""
        console.print(f"  {stage}: {size.parameters:,} parameters{flops}", soft_wrap=True)
    if "at the target" in stages:
        widths = (
            f"{name} {len(alive) * run.channels.groups[name].parts}"
            for name, alive in run.kept.items()
        )
        console.print(f"  its widths: {', '.join(widths)}", soft_wrap=True)
    console.print(f"  not counted: {', '.join(run.flops.uncounted) or 'nothing'}", soft_wrap=True)


def _print_groups(run: ahp.Run) -> None:
    table = Table("shrinks", "width", "tensors that follow")
    for name, group in run.channels.groups.items():
        width = f"{group.width} heads" if group.heads else str(group.size)
        table.add_row(name, width, str(len({member.key for member in group.members})))
    console.print(table if table.rows else "No layer can shrink. The codec works all the same.")
    for name, reason in run.channels.left_whole.items():
        console.print(f"{name} is left whole: {reason}", soft_wrap=True)
    if table.rows:
        least = {
            n: math.ceil(1000 * s) / 1000 for n, s in nearest_target(run)._asdict().items() if s
        }
        options = " and ".join(f"target_{name}={share}" for name, share in least.items())
        console.print(f"The least that can be ordered is {options}", soft_wrap=True)


def _print_messages(server: ahp.Server, cohort: int) -> None:
    plain = 4 * sum(slot.size for slot in server.run.layout.values())
    first, later, upload = _message_sizes(server, cohort)
    lines = [
        f"\nMessages before any prune, for random updates in a cohort of {cohort}:",
        f"  float32, each way: {decimal(plain)}",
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
    """The whole cohort answers, since its size sets the precision."""
    clients = [ahp.Client(number, server.config.plugins) for number in range(cohort)]
    downloads = []
    for _ in range(_TRIAL_ROUNDS):
        server.begin_round(range(cohort))
        for number, client in enumerate(clients):
            download = server.send(number)
            downloads.append(len(download))
            state = client.receive(download)
            for slot in client.layout.with_role("trained"):
                state[slot.name].add_(torch.randn(slot.shape), alpha=1e-3)
            upload = client.send(state, num_examples=1)
            server.receive(number, upload)
        server.end_round()
    return downloads[0], downloads[-1], len(upload)
