"""Which logged runs are seeds of one job, and their mean."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, stdev

from fedahp_plugins import Config
from fedahp_plugins.lab.logs import LoggedRun

Groups = dict[str, list[LoggedRun]]


def grouped(runs: Sequence[LoggedRun]) -> Groups:
    """Runs that differ only in their seed, under a label that shows what sets them apart."""
    facts = {run: run.settings | run.traits() for run in runs}

    def kinds(keys: Iterable[str]) -> int:
        return len({tuple(repr(of_run.get(key)) for key in keys) for of_run in facts.values()})

    telling = [key for key in sorted({k for run in runs for k in run.settings}) if kinds([key]) > 1]
    for key in dict.fromkeys(key for run in runs for key in run.traits()):
        if kinds([*telling, key]) > kinds(telling):  # else the label has said it already
            telling.append(key)

    def label(run: LoggedRun) -> str:
        known = [key for key in telling if key in facts[run]]
        return " ".join([run.method, *(f"{key}={facts[run][key]}" for key in known)])

    return {
        name + origin: seeds
        for name, alike in _by(label, runs).items()
        for origin, seeds in _of_distinct_seeds(alike).items()
    }


def _of_distinct_seeds(runs: list[LoggedRun]) -> Groups:
    """A log does not show its data, so two runs with one seed may differ in anything else."""
    for origin in (lambda run: ""), (lambda run: f" in {run.path.parent}"):
        groups = _by(origin, runs)
        if all(len({run.seed for run in group}) == len(group) for group in groups.values()):
            return groups
    return _by(lambda run: f" from {run.path}:{run.line}", runs)


def _by(key: Callable[[LoggedRun], str], runs: Sequence[LoggedRun]) -> Groups:
    groups: Groups = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return groups


def target_of(groups: Groups) -> float | None:
    """The accuracy that the runs were to stop at; else the best plain FedAvg's, less a point."""
    firsts = [runs[0] for runs in groups.values()]
    if not all("acc" in (run.metric or "").lower() for run in firsts):
        return None
    if ordered := [target for run in firsts if (target := run.settings.get("target_accuracy"))]:
        return float(min(ordered))
    scores = [
        mean_and_spread(runs)["score"][0]
        for runs in groups.values()
        if runs[0].method == "fedavg" and not runs[0].settings.keys() & Config.model_fields.keys()
    ]
    best = max(filter(math.isfinite, scores), default=None)
    return None if best is None else best - (1 if best > 1 else 0.01)  # some apps give percent


def mean_and_spread(
    runs: Sequence[LoggedRun], target: float | None = None
) -> dict[str, tuple[float, float | None]]:
    totals = [run.totals() for run in runs]
    for run, total in zip(runs, totals, strict=True) if target is not None else ():
        total["seconds_to_target"] = run.seconds_to(target or 0)
    columns = {name: [total[name] for total in totals] for name in totals[0]}
    return {
        name: (
            fmean(values),
            stdev(values) if len(values) > 1 and math.isfinite(sum(values)) else None,
        )
        for name, values in columns.items()
    }
