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
from fedahp_plugins.lab.data import Images
from fedahp_plugins.lab.trainer import Trainer


@dataclass(frozen=True)
class Job:
    client_id: int
    round: int
    shard: Images
    download: bytes
    memory: Memory | None
    slowdown: float


@dataclass(frozen=True)
class Memory:
    """What a client keeps between rounds."""

    state: bytes
    local_tensors: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    upload: bytes | ahp.MessageError
    memory: Memory
    #: Processor time from download to upload, times the slowdown.
    seconds: float


class Node:
    """Plays one client after another on the same model object."""

    def __init__(self, trainer: Trainer, plugins: tuple[str, ...]) -> None:
        self._trainer, self._plugins = trainer, plugins
        self._model = trainer.make_model()
        self._initial: dict[str, torch.Tensor] | None = None

    def __call__(self, job: Job) -> Outcome:
        model = self._model
        if job.memory:
            client = ahp.Client.from_bytes(job.memory.state, self._plugins)
        else:
            client = ahp.Client(job.client_id, self._plugins)
        arrival = time.thread_time()
        shared = client.receive(job.download)
        if self._initial is None:
            self._initial = {k: t.clone() for k, t in model.state_dict().items() if k not in shared}
        own = job.memory.local_tensors if job.memory else self._initial
        ahp.load_state_dict(model, shared | {k: torch.as_tensor(t) for k, t in own.items()})
        start = time.thread_time()
        with ahp.GradientMeter() as meter:
            metrics = self._trainer.train(model, job.shard, job.client_id, job.round)
        seconds, state = time.thread_time() - start, model.state_dict()
        upload: bytes | ahp.MessageError
        try:
            upload = client.send(
                state,
                num_examples=len(job.shard),
                loss=metrics.pop("loss"),
                grad_norm=meter.mean,
                seconds=seconds * job.slowdown,
                metrics=metrics,
            )
        except ahp.MessageError as error:
            upload = error
        total = (time.thread_time() - arrival) * job.slowdown
        local = {name: state[name].cpu().numpy().copy() for name in own}
        return Outcome(upload, Memory(client.to_bytes(), local), total)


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
