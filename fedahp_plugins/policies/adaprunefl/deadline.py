"""How long the quick clients need, and who in a cohort would keep them waiting."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fedahp_plugins.policies.adaprunefl.timing import Reply, Speed, fit_speed, host_delay

#: A cut must save this share of a client's time, and this many seconds: less is jitter.
_WORTH_SHARE, _WORTH_SECONDS = 0.2, 0.05
#: A client that we have not seen is taken to be slower than this share of those we have.
_UNSEEN_QUANTILE = 0.9
#: The deadline is what this share of the fleet, the quickest, needs for all of the work.
_WHOLE_QUANTILE = 0.1


@dataclass(frozen=True)
class Device:
    speed: Speed
    #: For the whole model and all steps.
    seconds: float
    least_steps: float
    num_examples: float


def worth(before: float, after: float) -> bool:
    return before - after > max(_WORTH_SHARE * before, _WORTH_SECONDS)


def survey(
    histories: Mapping[str, Sequence[Reply]], cohort: Sequence[str], work: float, num_bytes: float
) -> tuple[float, dict[str, Device]]:
    """The shortest sensible deadline, and what to expect of each client of the cohort."""
    delay = host_delay(histories.values())

    def device(replies: Sequence[Reply]) -> Device:
        speed, last = fit_speed(replies, delay), replies[-1]
        return Device(speed, speed.seconds(work, num_bytes), last.least_steps, last.num_examples)

    known = {client: device(replies) for client, replies in histories.items()}
    fleet = sorted(known.values(), key=lambda each: each.seconds)
    usual = fleet[len(fleet) // 2]
    unseen = fleet[int(_UNSEEN_QUANTILE * (len(fleet) - 1))]
    unseen = replace(unseen, num_examples=usual.num_examples)
    devices = {client: known.get(client, unseen) for client in cohort}
    # Someone must train the whole model, or its last channels and its statistics go stale.
    # A newcomer is a better bet for that than a client known to be slower than most.
    newcomers = sorted(devices.keys() - known.keys())
    if newcomers and min(each.seconds for each in devices.values()) > usual.seconds:
        devices[newcomers[0]] = usual
    quick = fleet[min(math.ceil(_WHOLE_QUANTILE * len(fleet)), len(fleet) // 4)]
    deadline = max(quick.seconds, min(each.seconds for each in devices.values()))
    for client in cohort:
        # One slow reply after quick ones may be a pause, and does not make a client late.
        if earlier := histories.get(client, ())[:-1]:
            seconds = min(devices[client].seconds, device(earlier).seconds)
            devices[client] = replace(devices[client], seconds=seconds)
    return deadline, devices
