"""Choose a deadline, and for each client that would miss it, the first channels of each layer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import median

import numpy as np

from fedahp_plugins import Broadcast, Run, hookimpl
from fedahp_plugins.policies.adaprunefl.solver import solve
from fedahp_plugins.policies.adaprunefl.timing import MEMORY, Reply, Speed, fit_speed, host_delay
from fedahp_plugins.policies.costs import FLOPS_PER_WEIGHT, Floats, Shares, costs_of
from fedahp_plugins.structure.channels import Kept
from fedahp_plugins.values import State

#: A sub-model must save this share of a client's time, and this many seconds: less is jitter.
_WORTH_SHARE, _WORTH_SECONDS = 0.2, 0.05
#: A client that we have not seen is taken to be slower than this share of those we have.
_UNSEEN_QUANTILE = 0.9
#: Widths go in so many steps, so that clients share downloads and seldom change shape.
_WIDTH_STEPS = 8
#: The deadline is what this share of the fleet, the quickest, needs for the whole model.
_WHOLE_QUANTILE = 0.1
#: A client that needs this many times the deadline with the thinnest branches is an outlier.
_MAX_STRETCH = 4
#: Links vary, and the round waits for the unluckiest: all times allow for one this much slower.
_LINK_MARGIN = 1.5


@dataclass(frozen=True)
class _Costs:
    """The current model's tensors: each one's share of the original work, and of a message."""

    shares: Shares
    work: Floats
    sizes: Floats


class Stragglers:
    name = "stragglers"

    @hookimpl
    def on_start(self, run: Run, state: State) -> None:
        state.setdefault("flops", _work(run))

    @hookimpl
    def on_broadcast(self, run: Run, broadcast: Broadcast, state: State) -> None:
        if broadcast.purpose != "train" or not state.get("replies"):
            return
        if state.get("planned") != run.round:
            state.update(planned=run.round, ratios=_plan(run, state))
        broadcast.kept = _sub_model(run, state["ratios"].get(str(broadcast.client_id)))

    @hookimpl(tryfirst=True)  # before a prune changes what the receipts refer to
    def on_round_end(self, run: Run, state: State) -> None:
        narrowed = {str(r.client_id): r.kept for r in run.receipts if r.kept}
        costs = _costs(run, state) if narrowed else None
        whole_sizes, whole_work = [], _work(run) / state["flops"]
        for receipt in run.receipts:
            work, size = whole_work, 1.0
            if costs and receipt.kept:
                ratios = [len(receipt.kept.get(name, k)) / len(k) for name, k in run.kept.items()]
                left = costs.shares.left(np.array(ratios))
                work, size = float(costs.work @ left), float(costs.sizes @ left)
            # The server saw the whole time, so a client cannot claim to have trained for longer.
            train = min(receipt.train_seconds, receipt.total_seconds)
            moved = receipt.bytes_down + receipt.bytes_up
            reply = Reply(work, receipt.num_examples, train, receipt.total_seconds - train, moved)
            histories, client = state.setdefault("replies", {}), str(receipt.client_id)
            # Tuples, which the copy of the state that each step makes need not walk through.
            histories[client] = (*histories.get(client, ())[1 - MEMORY :], tuple(reply))
            whole_sizes.append(moved / size)
        if whole_sizes:
            state["bytes"] = median(whole_sizes)
        if narrowed:
            widths = {c: {name: len(k) for name, k in kept.items()} for c, kept in narrowed.items()}
            message = f"{len(narrowed)} of {len(run.receipts)} clients trained a sub-model"
            run.say("sub-models", message, deadline=state["deadline"], widths=widths)


def _plan(run: Run, state: State) -> dict[str, list[float]]:
    """Keep ratios for those of the cohort that need them."""
    deadline, late = _late_clients(run, state)
    if late and not run.channels.groups:
        run.say("no-sub-models", "slow clients get the whole model: no layer can shrink", once=True)
    if not (late and run.channels.groups):
        return {}
    costs, floor = _costs(run, state), run.config.min_keep
    moved = _LINK_MARGIN * state["bytes"] * costs.sizes
    seconds = {c: speed.compute * costs.work + speed.per_byte * moved for c, speed in late.items()}

    def time_with(client: str, ratios: Floats) -> float:
        return late[client].fixed + float(seconds[client] @ costs.shares.left(ratios))

    floors = dict.fromkeys(late, np.full(len(run.kept), floor))
    if not run.config.deadline:
        # A narrower trunk computes something else, and costs accuracy: only outliers get one.
        least = np.where(costs.shares.weights > 1, 1, floor)
        needs = {client: time_with(client, least) for client in late}
        needs = {c: need for c, need in needs.items() if need < _MAX_STRETCH * deadline}
        floors |= dict.fromkeys(needs, least)
        # The round waits for its slowest client, so narrowing others past that gains nothing.
        deadline = max([deadline, *needs.values()])
    state["deadline"], plans = deadline, {}
    for client, speed in late.items():
        ratios = solve(costs.shares, seconds[client], deadline - speed.fixed, floors[client])
        if _worth(time_with(client, np.ones_like(ratios)), time_with(client, ratios)):
            plans[client] = ratios.tolist()
    return plans


def _late_clients(run: Run, state: State) -> tuple[float, dict[str, Speed]]:
    """The deadline, and those of the cohort that would miss it with the whole model."""
    histories = {c: [Reply(*reply) for reply in replies] for c, replies in state["replies"].items()}
    delay = host_delay(histories.values())
    speeds = {client: fit_speed(replies, delay) for client, replies in histories.items()}
    work = _work(run) / state["flops"]

    def whole_time(speed: Speed) -> float:
        return speed.seconds(work, _LINK_MARGIN * state["bytes"])

    fleet = sorted(speeds.values(), key=whole_time)
    unseen = fleet[int(_UNSEEN_QUANTILE * (len(fleet) - 1))]
    cohort = {str(client): speeds.get(str(client), unseen) for client in run.cohort}
    # Someone must train the whole model, or its last channels and its statistics go stale.
    # A newcomer is a better bet for that than a client known to be slower than most.
    usual, newcomers = fleet[len(fleet) // 2], sorted(cohort.keys() - speeds.keys())
    if newcomers and min(map(whole_time, cohort.values())) > whole_time(usual):
        cohort[newcomers[0]] = usual
    quick = fleet[min(math.ceil(_WHOLE_QUANTILE * len(fleet)), len(fleet) // 4)]
    deadline = run.config.deadline or max(whole_time(quick), min(map(whole_time, cohort.values())))

    def is_late(client: str) -> bool:
        """One slow reply after quick ones may be a pause, and does not count."""
        earlier = histories.get(client, [])[:-1]
        fits = [cohort[client], *([fit_speed(earlier, delay)] if earlier else [])]
        return _worth(min(map(whole_time, fits)), deadline)

    return deadline, {client: speed for client, speed in cohort.items() if is_late(client)}


def _work(run: Run) -> float:
    weights = sum(slot.size for slot in run.layout.with_role("trained"))
    return (run.flops.total or 0) + FLOPS_PER_WEIGHT * weights


def _worth(before: float, after: float) -> bool:
    return before - after > max(_WORTH_SHARE * before, _WORTH_SECONDS)


def _costs(run: Run, state: State) -> _Costs:
    costs = costs_of(run)
    return _Costs(costs.shares, costs.work / state["flops"], costs.trained / costs.trained.sum())


def _sub_model(run: Run, ratios: list[float] | None) -> Kept:
    kept = {}
    for (name, alive), ratio in zip(run.kept.items(), ratios, strict=True) if ratios else ():
        share = max(round(ratio * _WIDTH_STEPS) / _WIDTH_STEPS, run.config.min_keep)
        width = max(math.ceil(share * len(alive)), run.channels.groups[name].least)
        if width < len(alive):
            kept[name] = alive[:width]
    return kept
