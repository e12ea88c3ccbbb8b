"""Time each reply, and give each client that would be late fewer steps and the first channels."""

from __future__ import annotations

import logging
import math
from statistics import median
from typing import Any

import numpy as np

from fedahp_plugins import Aggregation, Broadcast, Download, Run, Update, hookimpl
from fedahp_plugins.codec.layout import Tensors
from fedahp_plugins.policies.adaprunefl import growth, steps
from fedahp_plugins.policies.adaprunefl.deadline import Device, survey, worth
from fedahp_plugins.policies.adaprunefl.memory import fitting
from fedahp_plugins.policies.adaprunefl.plan import Plan, Planner
from fedahp_plugins.policies.adaprunefl.timing import MEMORY, Reply
from fedahp_plugins.policies.costs import FLOPS_PER_WEIGHT, Costs, Floats, costs_of
from fedahp_plugins.structure.channels import Kept
from fedahp_plugins.values import State

logger = logging.getLogger("fedahp")
#: The server remembers the times of so many clients, the latest, or of one whole cohort.
_MAX_CLIENTS = 2048


class Stragglers:
    name = "stragglers"
    needs = "nothing"

    @hookimpl
    def on_start(self, run: Run, state: State) -> None:
        state.setdefault("flops", _work(run))

    @hookimpl
    def on_broadcast(self, run: Run, broadcast: Broadcast, state: State) -> None:
        if broadcast.purpose != "train":
            return
        if state.get("planned") != run.round:
            state.update(planned=run.round, steps={}, widths={}, common=1.0)
            if state.get("replies"):
                _plan(run, state)
        client = str(broadcast.client_id)
        if widths := state["widths"].get(client):
            broadcast.kept = {n: alive[: widths[n]] for n, alive in run.kept.items() if n in widths}
        if run.config.min_steps < 1:
            allowed = state["steps"].get(client, 1.0)
            broadcast.settings[self.name] = [allowed, state["common"], run.unlabelled]

    @hookimpl
    def on_client_receive(self, download: Download, settings: list[Any]) -> None:
        download.steps = settings[0]

    @hookimpl
    def on_client_update(self, update: Update, received: Tensors, settings: list[Any]) -> None:
        allowed, common, unlabelled = settings
        if update.least_steps < 1:
            update.notes[self.name] = [update.steps, update.least_steps]
        if (factor := common / steps.plausible(update.steps, allowed)) != 1:
            steps.rescale(update, received, factor, unlabelled)

    @hookimpl
    def on_aggregate(self, run: Run, aggregation: Aggregation, state: State) -> None:
        steps.carry_on(run, aggregation, state["common"])

    @hookimpl(tryfirst=True)  # before a prune changes what the receipts refer to
    def on_round_end(self, run: Run, state: State) -> None:
        if not run.receipts:
            return
        replies = _record(run, state)
        deadline, cohort = state.get("deadline"), len(replies)
        if shares := {client: r.steps for client, r in replies.items() if r.steps < 1}:
            message = f"{len(shares)} of {cohort} clients took fewer steps"
            run.say("fewer-steps", message, deadline=deadline, steps=shares)
        if narrowed := {str(r.client_id): r.kept for r in run.receipts if r.kept}:
            widths = {c: {name: len(k) for name, k in kept.items()} for c, kept in narrowed.items()}
            message = f"{len(narrowed)} of {cohort} clients trained a sub-model"
            run.say("sub-models", message, deadline=deadline, widths=widths)
        if (state["steps"] or state["widths"]) and not run.config.deadline:
            growth.watch(run, state)


def _record(run: Run, state: State) -> dict[str, Reply]:
    costs = costs_of(run) if any(receipt.kept for receipt in run.receipts) else None
    histories, replies, whole_sizes = state.setdefault("replies", {}), {}, []
    for receipt in run.receipts:
        client, work, size = str(receipt.client_id), _work(run), 1.0
        if costs and receipt.kept:
            left = costs.shares.left(_ratios(run, receipt.kept))
            work, size = float(costs.work @ left), float(_sizes(costs) @ left)
        # The server saw the whole time, so a client cannot claim to have trained for longer.
        train = min(receipt.train_seconds, receipt.total_seconds)
        moved = receipt.bytes_down + receipt.bytes_up
        taken = steps.read_note(receipt.notes.get(Stragglers.name), state["steps"].get(client, 1))
        times = train, receipt.total_seconds - train
        replies[client] = Reply(work / state["flops"], receipt.num_examples, *times, moved, *taken)
        if client in histories:
            _check_count(run, Reply(*histories[client][-1]), replies[client])
        # Tuples, which the copy of the state that each step makes need not walk through.
        histories[client] = (*histories.pop(client, ())[1 - MEMORY :], tuple(replies[client]))
        whole_sizes.append(moved / size)
    for client in list(histories)[: -max(_MAX_CLIENTS, len(replies))]:
        del histories[client]
    state["bytes"] = median(whole_sizes)
    return replies


def _check_count(run: Run, before: Reply, now: Reply) -> None:
    fewer, said = now.steps / before.steps, len(run.events)
    if fewer <= 0.5 and math.isclose(now.num_examples / before.num_examples, fewer, rel_tol=0.2):
        message = (
            "a client's number of examples fell with its steps, so its data counts for less. "
            "Report the size of its data set, and not the examples that budgeted gave it"
        )
        run.say("examples-fell", message, once=True)
        if len(run.events) > said:
            logger.warning("%s", message)


def _plan(run: Run, state: State) -> None:
    config, num_bytes = run.config, state["bytes"]
    histories = {c: [Reply(*reply) for reply in replies] for c, replies in state["replies"].items()}
    cohort = [str(client) for client in run.cohort]
    deadline, devices = survey(histories, cohort, _work(run) / state["flops"], num_bytes)
    deadline = state["deadline"] = config.deadline or deadline * growth.stretch(run, state)
    late = {client: each for client, each in devices.items() if worth(each.seconds, deadline)}
    if not late:
        return
    if not run.channels.groups and any(each.least_steps == 1 for each in late.values()):
        message = "slow clients get the whole model: no layer can shrink. Use budgeted on them"
        run.say("no-sub-models", message, once=True)
    costs = costs_of(run)
    work, sizes = costs.work / state["flops"], num_bytes * _sizes(costs)
    planner = Planner(costs.shares, work, sizes, config.min_steps, config.min_keep)
    widest = {client: _ratios(run, fitting(run, client)) for client in late}
    state["deadline"], plans = planner.plans(late, widest, deadline, firm=bool(config.deadline))
    _adopt(run, state, plans, devices)


def _adopt(run: Run, state: State, plans: dict[str, Plan], devices: dict[str, Device]) -> None:
    groups, kept = run.channels.groups, run.kept
    for client, plan in plans.items():
        # Rounded, so that the last bits of a time cannot set two hosts apart.
        if (share := float(f"{plan.steps:.2g}")) < 1:
            state["steps"][client] = share
        for (name, alive), ratio in zip(kept.items(), plan.ratios, strict=True):
            if (width := max(math.ceil(ratio * len(alive)), groups[name].least)) < len(alive):
                state["widths"].setdefault(client, {})[name] = width
    shares = [state["steps"].get(client, 1.0) for client in devices]
    state["common"] = steps.common_share(shares, [each.num_examples for each in devices.values()])


def _ratios(run: Run, kept: Kept) -> Floats:
    return np.array([len(kept.get(name, alive)) / len(alive) for name, alive in run.kept.items()])


def _sizes(costs: Costs) -> Floats:
    """Each tensor's share of a message."""
    sizes: Floats = costs.trained / (costs.trained.sum() or 1)
    return sizes


def _work(run: Run) -> float:
    weights = sum(slot.size for slot in run.layout.with_role("trained"))
    return (run.flops.total or 0) + FLOPS_PER_WEIGHT * weights or 1
