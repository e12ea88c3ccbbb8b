"""Run clients on all cores. As on a real node, a client's state goes in and out as bytes."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

import fedahp_plugins as ahp
from fedahp_plugins.codec.packing import pack, unpack
from fedahp_plugins.hosting.local import LocalEntries, local_part
from fedahp_plugins.hosting.turn import Reply, Turn, revive
from fedahp_plugins.lab.clock import CountedClock
from fedahp_plugins.lab.data import Images
from fedahp_plugins.lab.trainer import Trainer
from fedahp_plugins.structure.local import write_local


@dataclass(frozen=True)
class Job:
    client_id: int
    round: int
    shard: Images
    download: bytes
    #: What the client kept from its last turn: `Client.to_bytes`, and its packed local entries.
    saved: bytes | None
    local: bytes
    slowdown: float


@dataclass(frozen=True)
class Outcome:
    reply: Reply
    saved: bytes
    local: bytes
    #: Processor time from download to upload, times the slowdown.
    seconds: float


class Node:
    """Plays one client after another on the same model object."""

    def __init__(self, trainer: Trainer, plugins: tuple[str, ...]) -> None:
        self._trainer, self._plugins = trainer, plugins
        self._counted = CountedClock() if trainer.experiment.clock == "counted" else None
        self._model, self._start = trainer.make_model(), trainer.make_model().cpu().state_dict()

    def __call__(self, job: Job) -> Outcome:
        model, client_id, local = self._model, job.client_id, LocalEntries(self._start)
        local.keep(client_id, local.parse(unpack(job.local)))
        client = revive(job.saved, client_id, self._plugins, self._start)
        if counted := self._counted:
            counted.seconds = 0.0
        turn = Turn(
            client, lambda: job.slowdown * (counted.seconds if counted else time.thread_time())
        )
        ahp.load_state_dict(model, client.receive(job.download), strict=False)
        write_local(model, local.of(client_id, client.layout))
        with turn.training():
            metrics = self._trainer.train(model, job.shard, client_id, job.round)
            if counted and client.budget:
                examples = client.budget.used * self._trainer.experiment.epochs * len(job.shard)
                example = self._trainer.inputs(job.shard[:2])
                counted.train(model, example, client.budget.taken, examples)
        if counted:
            counted.exchange(client.layout)
        reply = turn.reply(
            model.state_dict(),
            num_examples=len(job.shard),
            loss=metrics.pop("loss"),
            metrics=metrics,
        )
        seconds = turn.elapsed
        local.keep(client_id, local_part(model, client.layout))
        return Outcome(reply, client.to_bytes(), pack(local.dump(client_id)), seconds)


_node: list[Node] = []


def _start_worker(trainer: Trainer, plugins: tuple[str, ...], threads: int) -> None:
    torch.set_num_threads(threads)
    _node.append(Node(trainer, plugins))


def _work(job: Job) -> Outcome:
    return _node[0](job)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def nodes(trainer: Trainer, plugins: tuple[str, ...], cores: int) -> Iterator[Any]:
    """A function from jobs to outcomes. A GPU gets one process; a CPU, one for each core."""
    torch.set_num_threads(cores)
    count = min(cores, trainer.experiment.cohort) if trainer.device == "cpu" else 1
    if count == 1:
        node = Node(trainer, plugins)
        yield lambda jobs: map(node, jobs)
        return
    # Forking a process whose thread pool has run can hang it.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(count, context, _start_worker, (trainer, plugins, cores // count))

    def run(jobs: Iterable[Job]) -> Iterator[Outcome]:
        torch.set_num_threads(1)  # idle threads spin, and would take the workers' cores
        yield from pool.map(_work, jobs)
        torch.set_num_threads(cores)

    try:
        yield run
    finally:
        pool.shutdown(cancel_futures=True)
