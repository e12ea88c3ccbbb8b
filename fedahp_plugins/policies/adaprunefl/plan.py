"""Steps and widths together: steps for a slow processor, widths for what steps cannot save."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedahp_plugins.policies.adaprunefl.deadline import Device, worth
from fedahp_plugins.policies.adaprunefl.solver import solve
from fedahp_plugins.policies.adaprunefl.timing import Speed
from fedahp_plugins.policies.costs import Floats, Shares

#: Widths go in so many steps, so that clients share downloads and seldom change shape.
_WIDTH_STEPS = 8
#: A client that needs this many times the deadline with its least work is an outlier.
_MAX_STRETCH = 4
#: Steps give way to a client's messages until those take this share of its time.
_MESSAGE_SHARE = 0.75


class Plan(NamedTuple):
    steps: float
    #: The share of its channels that each group keeps.
    ratios: Floats


@dataclass(frozen=True)
class Planner:
    """For the current model."""

    shares: Shares
    #: Of each tensor: its share of the unpruned model's work, and its bytes in an exchange.
    work: Floats
    num_bytes: Floats
    min_steps: float
    min_keep: float

    def plans(
        self, late: Mapping[str, Device], widest: Mapping[str, Floats], deadline: float, firm: bool
    ) -> tuple[float, dict[str, Plan]]:
        """The deadline, which may move unless it is `firm`, and the plans that are worthwhile."""
        thinnest = np.full(len(self.shares.weights), self.min_keep)
        floors = {
            client: Plan(max(self.min_steps, device.least_steps), thinnest)
            for client, device in late.items()
        }
        if not firm:
            # A narrower trunk computes something else, and costs accuracy: only outliers get one.
            branches, most = np.where(self.shares.weights > 1, 1, thinnest), _MAX_STRETCH * deadline
            for client, device in late.items():
                mild = Plan(floors[client].steps, np.minimum(branches, widest[client]))
                need = self.seconds(device.speed, mild)
                if need < most:
                    floors[client] = mild
                    unnarrowed = self._by_steps(device.speed, Plan(mild.steps, widest[client]))
                    # The round waits for its slowest, so cutting others past that gains nothing.
                    deadline = max(deadline, need, unnarrowed if unnarrowed < most else 0)
        plans = {}
        for client, device in late.items():
            whole = Plan(1.0, widest[client])
            plan = self._fit(device.speed, deadline, floors[client], whole)
            if worth(self.seconds(device.speed, whole), self.seconds(device.speed, plan)):
                plans[client] = plan
        return deadline, plans

    def seconds(self, speed: Speed, plan: Plan) -> float:
        left = self.shares.left(plan.ratios)
        return speed.seconds(float(self.work @ left), float(self.num_bytes @ left), plan.steps)

    def _by_steps(self, speed: Speed, plan: Plan) -> float:
        """Fewer steps cost less accuracy than narrower layers, so this time is worth waiting.

        It is that of the plan, but for messages beyond their share. Without `budgeted` it is none.
        """
        if plan.steps == 1:
            return 0.0
        whole = self.seconds(speed, plan)
        training = whole - self.seconds(speed, Plan(0, plan.ratios))
        # Each round costs the host's delay, so training for less than that saves little.
        return speed.delay + max(
            min(whole - speed.delay, training / (1 - _MESSAGE_SHARE)), speed.delay
        )

    def _fit(self, speed: Speed, deadline: float, least: Plan, most: Plan) -> Plan:
        room = deadline - speed.delay

        def steps_for(ratios: Floats, most_for_messages: float) -> float:
            none, all_ = (self.seconds(speed, Plan(steps, ratios)) for steps in (0, 1))
            training = room - min(none - speed.delay, most_for_messages)
            return min(max(training / max(all_ - none, 1e-12), least.steps), 1.0)

        steps, ratios = steps_for(most.ratios, _MESSAGE_SHARE * room), most.ratios
        if len(ratios) and worth(self.seconds(speed, Plan(steps, ratios)), deadline):
            costs = steps * speed.compute * self.work + speed.per_byte * self.num_bytes
            ratios = solve(self.shares, costs, room - steps * speed.fixed, least.ratios)
            ratios = np.maximum(np.round(ratios * _WIDTH_STEPS) / _WIDTH_STEPS, least.ratios)
            ratios = np.minimum(ratios, most.ratios)
        # Where widths do not or cannot make up for the messages, the steps keep what is theirs.
        return Plan(max(steps, steps_for(ratios, np.inf)), ratios)
