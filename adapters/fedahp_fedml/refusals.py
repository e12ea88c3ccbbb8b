"""What we cannot serve. FedML would ignore most of it silently, so we refuse before round 1."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from torch import nn

import fedahp_plugins as ahp
from fedahp_fedml.job import Dataset, Job
from fedahp_fedml.switches import solution_of

_BACKENDS = {"simulation": ["sp"], "cross_silo": ["GRPC", "MQTT_S3"]}
_SWITCHES = {
    "enable_fhe": (
        "FedML's server then never sees the mean, and ours needs it to make the downloads"
    ),
    "enable_contribution": "it would value clients by updates that we have rounded",
    "use_customized_hierarchical": "a silo's other processes would not follow a prune",
    "using_mlops": "our rounds do not report to FedML's cloud platform",
}


def refuse_unserved(args: Any, config: ahp.Config, dataset: Any, model: Any, flow: Any) -> None:
    """Raise one error that lists every problem."""
    _refuse([*_of_mode(args), *_of_options(args, config), *_of_parts(dataset, model, flow)])


def refuse_state_that_cannot_move(job: Job, server: ahp.Server) -> None:
    """In cross-silo, a process that serves other clients each round would mix up what they keep."""
    if job.args.client_num_per_round < job.args.client_num_in_total:
        kept = [f"The plugin '{name}' keeps state" for name in server.stateful_on_clients]
        kept += ["Some weights stay"] if server.config.local_keys else []
        _refuse(
            [
                f"{what} on each client, but FedML moves clients between processes when only some "
                "take part. Make client_num_per_round equal client_num_in_total, or simulate."
                for what in kept
            ]
        )


def _refuse(problems: list[str]) -> None:
    if problems:
        listed = "".join(f"\n- {problem}" for problem in problems)
        raise ahp.ConfigError(
            f"FedAHP cannot serve this job:{listed}\nTo run it without FedAHP, set method: off."
        )


def _of_mode(args: Any) -> Iterator[str]:
    mode = args.training_type
    if mode not in _BACKENDS:
        yield f"training_type is '{mode}', which has other rounds. Use simulation or cross_silo."
    elif args.backend not in _BACKENDS[mode]:
        yield (
            f"backend is '{args.backend}', which we have no messages for. "
            f"Use {' or '.join(_BACKENDS[mode])} for {mode}."
        )
    elif mode == "cross_silo":
        yield from _of_silos(args)
    if args.federated_optimizer != "FedAvg":
        yield (
            f"federated_optimizer is '{args.federated_optimizer}', which has its own aggregation "
            "and cannot read our updates. Use FedAvg."
        )


def _of_silos(args: Any) -> Iterator[str]:
    if args.scenario != "horizontal":
        yield (
            f"scenario is '{args.scenario}', where a silo's other processes would not follow a "
            "prune. Use horizontal."
        )
    if args.role not in ("server", "client"):
        yield f"role is '{args.role}', which FedML does not have. Use server or client."
    if args.role == "server":
        processes = len(json.loads(args.client_id_list))
        if processes != args.client_num_per_round:
            yield (
                f"client_id_list has {processes} processes and client_num_per_round is "
                f"{args.client_num_per_round}, but FedML waits for every process each round. Make "
                "them equal; to sample clients, raise client_num_in_total."
            )


def _of_options(args: Any, config: ahp.Config) -> Iterator[str]:
    for name, reason in _SWITCHES.items():
        if getattr(args, name, False):
            yield f"{name} is on, but {reason}. Turn it off."
    if solution_of(args) not in (None, "ldp", "cdp"):
        yield (
            f"enable_dp is on, but for dp_solution_type '{solution_of(args)}' FedML's rounds add "
            "no noise. Use ldp or cdp."
        )
    if solution_of(args) and config.checkpoint:
        yield (
            "enable_dp is on, but a resumed run would draw the same noise again from random_seed, "
            "and forget the privacy that it has spent. Leave checkpoint out."
        )
    if config.num_rounds != args.comm_round:
        yield (
            f"num_rounds is {config.num_rounds}, but comm_round ({args.comm_round}) decides when "
            "the job ends. Leave num_rounds out."
        )


def _of_parts(dataset: Any, model: Any, flow: Any) -> Iterator[str]:
    if flow is not None:
        yield "An algorithm_flow sends its own messages, which we never see. Use a trainer."
    if not isinstance(model, nn.Module):
        yield f"The model is a {type(model).__name__}, and we need PyTorch. Pass an nn.Module."
    if not isinstance(dataset, list | tuple) or len(dataset) != len(Dataset._fields):
        yield "The data set is not FedML's list of eight. Pass the first value of fedml.data.load."
