"""Put what a round did into Flower's log and metrics."""

from __future__ import annotations

from collections import Counter
from logging import INFO

from flwr.common import log

import fedahp_plugins as ahp

Figures = dict[str, int | float]


class Ledger:
    """Each byte and prune goes into the training metrics once.

    Flower asks for those before a round's evaluation and prune, which then count in the next.
    """

    def __init__(self) -> None:
        self._owed: Counter[str] = Counter()

    def figures(self, report: ahp.RoundReport) -> Figures:
        """For a round that is not over."""
        self._owed.update(_sums(report))
        figures = _figures(self._owed, report)
        self._owed = Counter({name: -value for name, value in _sums(report).items()})
        return figures

    def close(self, report: ahp.RoundReport) -> None:
        self._owed.update(_sums(report))


def figures_of(report: ahp.RoundReport) -> Figures:
    return _figures(_sums(report), report)


def _sums(report: ahp.RoundReport) -> dict[str, int]:
    return {
        "bytes-up": report.bytes_up,
        "bytes-down": report.bytes_down,
        "float32": report.bytes_float32,
        "prunes": sum(event.kind == "prune" for event in report.events),
    }


def _figures(sums: dict[str, int], report: ahp.RoundReport) -> Figures:
    saving = sums["float32"] / max(sums["bytes-up"] + sums["bytes-down"], 1)
    figures = {**sums, "saving": saving, "parameters": report.parameters, "flops": report.flops}
    return {f"fedahp-{k}": v for k, v in figures.items() if v is not None and k != "float32"}


def say_loader(run: ahp.Run, compact: bool) -> None:
    """Say once which of the two kinds of handler the run has."""
    if not run.channels.groups:
        return
    if compact:
        message = (
            "handlers load with fedahp_plugins.load_state_dict and train the compact model, so "
            "a prune saves both bytes and local compute"
        )
        run.say("compact-handler", message, once=True)
    else:
        message = (
            "handlers train the full-size model, padded with zeros, so a prune saves bytes only; "
            "load with fedahp_plugins.load_state_dict to save local compute too"
        )
        run.say("padded-handler", message, once=True)
        if run.config.stragglers:
            message = "for the same reason, a sub-model helps a thin link, but no slow processor"
            run.say("padded-sub-models", message, once=True)


def log_events(report: ahp.RoundReport) -> None:
    for event in report.events:
        if event.kind != "left-out":  # those were warnings, with the node's id
            log(INFO, "FedAHP: %s", event.message)


class FinalEvents:
    """A plugin, since what the guard does at the end is in no round's report."""

    name = "flower-log"

    @ahp.hookimpl(trylast=True)
    def on_finish(self, run: ahp.Run) -> None:
        log_events(run.report())
