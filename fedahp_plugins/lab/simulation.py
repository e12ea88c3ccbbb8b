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
from fedahp_plugins.files import replacing
from fedahp_plugins.lab.fleet import Fleet
from fedahp_plugins.lab.task import Task
from fedahp_plugins.lab.workers import Job, Memory, Outcome, available_cores, nodes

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
    #: The sum over rounds of the slowest client's time and the server's.
    seconds: float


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
    experiment, log = task.experiment, config.log or (out and out / "log.jsonl")
    fleet = Fleet(experiment.fleet, experiment.clients, task.seed) if experiment.fleet else None
    server = ahp.Server(
        task.make_model(),
        task.example_inputs,
        config.replace(num_rounds=experiment.rounds, log=log),
    )
    memories: dict[int, Memory] = {}
    reports = []
    with nodes(task.trainer, config.plugins, cores or available_cores()) as run_jobs:
        for number in range(1, experiment.rounds + 1):
            shards = {client: task.shard(client) for client in task.cohort(number)}
            server.begin_round(shards)
            jobs = [
                Job(
                    c,
                    number,
                    shards[c],
                    server.send(c),
                    memories.get(c),
                    fleet.slowdown(c) if fleet else 1,
                )
                for c in sorted(shards, key=lambda client: -len(shards[client]))
            ]
            for outcome, job in zip(run_jobs(jobs), jobs, strict=True):
                memories[job.client_id] = outcome.memory
                _deliver(server, job, outcome, fleet)
            reports.append(server.end_round(partial(task.evaluate, round_number=number)))
            on_round(reports[-1])
            if prune_at and number in prune_at:
                server.prune(prune_at[number])
    summary = _summarise(task, server, reports)
    if out:
        try:
            ahp.export_model(server.model, task.example_inputs, out)
        except ahp.ModelError as error:
            logger.warning("%s", error)
        record = {"experiment": experiment.model_dump(), "config": config.model_dump()}
        with replacing(out / "summary.json") as path:  # last, since it marks the run as done
            path.write_text(json.dumps(asdict(summary) | record, indent=1), encoding="utf-8")
    return summary


def _deliver(server: ahp.Server, job: Job, outcome: Outcome, fleet: Fleet | None) -> None:
    try:
        if isinstance(outcome.upload, ahp.MessageError):
            raise outcome.upload
        sizes = len(job.download), len(outcome.upload)
        link = fleet.link_seconds(job.client_id, job.round, *sizes) if fleet else 0
        server.receive(job.client_id, outcome.upload, outcome.seconds + link)
    except ahp.MessageError as error:
        logger.warning("client %d is left out: %s", job.client_id, error)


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
        seconds=sum(r.seconds + r.server_seconds for r in reports),
    )
