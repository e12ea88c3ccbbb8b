"""Train a task through the real server, clients and messages."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn

import fedahp_plugins as ahp
from fedahp_plugins.codec.packing import pack, unpack
from fedahp_plugins.files import replacing
from fedahp_plugins.hosting.clients import Clients
from fedahp_plugins.hosting.local import with_local
from fedahp_plugins.hosting.settings import require_no_privacy, require_one_exchange
from fedahp_plugins.lab.clock import CountedServer
from fedahp_plugins.lab.data import Images
from fedahp_plugins.lab.target import first_to_reach
from fedahp_plugins.lab.task import Task, last_tenth
from fedahp_plugins.lab.workers import Job, Outcome, available_cores, nodes
from fedahp_plugins.structure.export import export_or_warn

Metrics = dict[str, float]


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
    """Run to the experiment's end. `out` gets the log, a summary and the final model."""
    require_one_exchange(config)
    require_no_privacy(config, "the command")
    experiment, log = task.experiment, config.log or (out and out / "log.jsonl")
    num_rounds = None if experiment.open_ended else experiment.rounds
    run = _Simulation(task, config.replace(num_rounds=num_rounds, log=log))
    flags: dict[str, Any] = experiment.model_dump() | {"prune_at": str(prune_at or "")}
    run.server.run.say("experiment", "the workload and its flags", **flags)  # for `fedahp report`
    with nodes(task.trainer, config.plugins, cores or available_cores()) as run_jobs:
        for number in range(1, experiment.rounds + 1):
            on_round(run.round(number, run_jobs))
            if prune_at and number in prune_at:
                run.server.prune(prune_at[number])
            if run.is_over:
                break
    summary = run.finish()
    if out:
        run.export(out)
        record = {"experiment": experiment.model_dump(), "config": config.model_dump()}
        with replacing(out / "summary.json") as path:  # last, since it marks the run as done
            path.write_text(json.dumps(asdict(summary) | record, indent=1), encoding="utf-8")
    return summary


class _Simulation:
    def __init__(self, task: Task, config: ahp.Config) -> None:
        self._fleet, model = task.fleet, task.make_model()
        clocks = [CountedServer()] if task.experiment.clock == "counted" else []
        self.server = ahp.Server(model, task.example_inputs, config, clocks)
        self._task, self._clients = task, Clients(model.cpu().state_dict())
        self._reports: list[ahp.RoundReport] = []
        self._seconds = 0.0
        #: Whether the experiment's time or target accuracy has been reached.
        self.is_over = False

    def round(
        self, number: int, run_jobs: Callable[[list[Job]], Iterable[Outcome]]
    ) -> ahp.RoundReport:
        shards = {client: self._task.shard(client) for client in self._task.cohort(number)}
        self.server.begin_round(shards)
        longest_first = sorted(shards, key=lambda client: -len(shards[client]))
        jobs = [self._job(client, number, shards[client]) for client in longest_first]
        for outcome, job in zip(run_jobs(jobs), jobs, strict=True):
            self._deliver(job, outcome)
        self.server.aggregate()
        experiment, so_far = self._task.experiment, self.server.run.report()
        self.is_over = self._seconds + so_far.seconds >= (experiment.seconds or math.inf)
        evaluate = partial(self._task.evaluate, round_number=number, last=self.is_over)
        report = self.server.end_round(partial(self._at_sites, evaluate))
        self._reports.append(report)
        self._seconds += report.seconds + report.server_seconds
        if experiment.target_accuracy:
            self.is_over |= first_to_reach(self._tests(), experiment.target_accuracy) is not None
        return report

    def _tests(self) -> list[float | None]:
        return [report.metrics.get("test_accuracy") for report in self._reports]

    def finish(self) -> Summary:
        task, reports = self._task, self._reports
        model, final = self.server.finish(), self.server.run.report()
        up, down = sum(r.bytes_up for r in reports), sum(r.bytes_down for r in reports)
        test = partial(task.trainer.evaluate, images=task.test)
        latest = self._tests()[-len(last_tenth(len(reports))) :]
        return Summary(
            method=self.server.config.method,
            accuracy=fmean(score for score in latest if score is not None),
            final_accuracy=self._at_sites(test, model)["accuracy"],
            bytes_up=up,
            bytes_down=down,
            saving=sum(r.bytes_float32 for r in reports) / (up + down),
            parameters=final.parameters,
            flops=final.flops,
            seconds=self._seconds,
        )

    def export(self, out: Path) -> None:
        if not self._clients.local.any_trained:
            export_or_warn(self.server.model, self._task.example_inputs, out)
            return
        for key in self._clients.local.changed:  # tracing a program for each would take long
            export_or_warn(self._site_model(self.server.model, key), None, out / f"client-{key}")

    def _job(self, client: int, number: int, shard: Images) -> Job:
        clients = self._clients
        download = clients.download(self.server, client)
        kept = clients.shelf.get(str(client)), pack(clients.local.dump(client))
        slowdown = self._fleet.slowdown(client) if self._fleet else 1
        return Job(client, number, shard, download, *kept, slowdown)

    def _deliver(self, job: Job, outcome: Outcome) -> None:
        client, local = job.client_id, self._clients.local.parse(unpack(outcome.local))
        self._clients.shelf.put(str(client), outcome.saved)
        sizes = len(job.download), len(outcome.reply)
        link = self._fleet.link_seconds(client, job.round, *sizes) if self._fleet else 0
        self._clients.end_turn(self.server, client, outcome.reply, local, outcome.seconds + link)

    def _at_sites(self, evaluate: Callable[[nn.Module], Metrics], model: nn.Module) -> Metrics:
        """With local layers, the mean over the last cohort's models: nobody trains the server's."""
        if not self._clients.local.any_trained:
            return evaluate(model)
        scores = [evaluate(self._site_model(model, client)) for client in self.server.run.cohort]
        return {name: fmean(score[name] for score in scores) for name in scores[0]}

    def _site_model(self, shared: nn.Module, client: ahp.ClientId) -> nn.Module:
        return with_local(shared, self._clients.local.of(client, self.server.run.layout))
