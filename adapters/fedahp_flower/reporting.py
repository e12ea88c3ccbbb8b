"""Put what a round did into Flower's log and metrics."""

from __future__ import annotations

from logging import INFO

from flwr.common import log

import fedahp_plugins as ahp


def as_metrics(report: ahp.RoundReport) -> dict[str, int | float]:
    figures = {
        "bytes-up": report.bytes_up,
        "bytes-down": report.bytes_down,
        "saving": report.saving,
        "parameters": report.parameters,
        "flops": report.flops,
        "prunes": sum(event.kind == "prune" for event in report.events),
    }
    return {f"fedahp-{name}": value for name, value in figures.items() if value is not None}


def log_report(report: ahp.RoundReport, summary: str | None = None) -> None:
    log(INFO, "FedAHP: %s", summary or report)
    for event in report.events:
        log(INFO, "FedAHP: %s", event.message)


def say_loader(run: ahp.Run, compact: bool) -> None:
    """Say once which of the two kinds of handler the run has."""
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


class FinalReport:
    """A plugin, since what the guard does at the end is in no round's report."""

    name = "flower-log"

    @ahp.hookimpl(trylast=True)
    def on_finish(self, run: ahp.Run) -> None:
        report = run.report()
        log_report(
            report,
            f"finished with {report.parameters:,} parameters; the last evaluation took "
            f"{report.bytes_up:,} B up, {report.bytes_down:,} B down",
        )
