"""Train a task through the real server, clients and messages."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import fedahp_plugins as ahp
from fedahp_plugins.lab.task import Task
from fedahp_plugins.lab.workers import Job, Memory, available_cores, nodes

logger = logging.getLogger("fedahp")


@dataclass(frozen=True)
class Summary:
    method: str
    #: On the test set, averaged over the last tenth of the rounds.
    accuracy: float
    #: Of the saved model, on the test set.
    final_accuracy: float
    bytes_up: int
    bytes_down: int
    saving: float
    parameters: int
    flops: int | None


def simulate(
    task: Task,
    config: ahp.Config,
    out: Path | None = None,
    cores: int | None = None,
    prune_at: Mapping[int, float] | None = None,
    on_round: Callable[[ahp.RoundReport], None] = lambda report: None,
) -> Summary:
    """Run all rounds. `out` gets the log, a summary and the final model."""
    if config.bounds == "current":
        raise ahp.ConfigError(
            "bounds='current' needs a second exchange, which only fedahp_loop.Federation makes. "
            "Leave it at 'previous'."
        )
    log = config.log or (out and out / "log.jsonl")
    config = config.replace(num_rounds=task.experiment.rounds, log=log)
    server = ahp.Server(task.make_model(), task.example_inputs, config)
    memories: dict[int, Memory] = {}
    reports = []
    with nodes(task.trainer, config.plugins, cores or available_cores()) as run_jobs:
        for number in range(1, task.experiment.rounds + 1):
            shards = {client: task.shard(client) for client in task.cohort(number)}
            server.begin_round(shards)
            largest_first = sorted(shards, key=lambda client: -len(shards[client]))
            jobs = (
                Job(c, number, shards[c], server.send(c), memories.get(c)) for c in largest_first
            )
            for outcome in run_jobs(jobs):
                memories[outcome.client_id] = outcome.memory
                try:
                    if isinstance(outcome.upload, ahp.MessageError):
                        raise outcome.upload
                    server.receive(outcome.client_id, outcome.upload, outcome.seconds)
                except ahp.MessageError as error:
                    logger.warning("client %d is left out: %s", outcome.client_id, error)
            reports.append(server.end_round(partial(task.evaluate, round_number=number)))
            on_round(reports[-1])
            if prune_at and number in prune_at:
                server.prune(prune_at[number])
    summary = _summarise(task, server, reports)
    if out:
        record = {"experiment": task.experiment.model_dump(), "seed": task.seed, **asdict(summary)}
        out.mkdir(parents=True, exist_ok=True)
        (out / "summary.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        try:
            ahp.export_model(server.model, task.example_inputs, out)
        except ahp.ModelError as error:
            logger.warning("%s", error)
    return summary


def _summarise(task: Task, server: ahp.Server, reports: list[ahp.RoundReport]) -> Summary:
    model, final = server.finish(), server.run.report()
    up, down = sum(r.bytes_up for r in reports), sum(r.bytes_down for r in reports)
    return Summary(
        method=server.config.method,
        accuracy=fmean(r.metrics["test_accuracy"] for r in reports if r.round in task.last_tenth),
        final_accuracy=task.trainer.evaluate(model, task.test)["accuracy"],
        bytes_up=up,
        bytes_down=down,
        saving=sum(r.bytes_float32 for r in reports) / (up + down),
        parameters=final.parameters,
        flops=final.flops,
    )
