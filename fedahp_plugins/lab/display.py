"""Progress and tables on the terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from fedahp_plugins import RoundReport
from fedahp_plugins.lab.simulation import Summary

#: Paths and layer names are users' text, and must not be read as markup.
console = Console(markup=False, highlight=False, emoji=False)
_LINES_WITHOUT_TERMINAL = 10


@contextmanager
def progress(label: str, rounds: int | None) -> Iterator[Callable[[RoundReport], None]]:
    """A bar on a terminal, and now and then a line elsewhere. Events are always printed."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[status]}"),
    )
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=rounds, status="")

        def show(report: RoundReport) -> None:
            status = f"accuracy {report.accuracy:.1%}, {report.saving:.0f}x fewer bytes"
            bar.update(task, completed=report.round, status=status)
            every = -(-(rounds or 100) // _LINES_WITHOUT_TERMINAL)
            if not console.is_terminal and report.round % every == 0:
                console.print(f"{label} {report}", soft_wrap=True)
            for event in report.events:
                if event.kind not in ("left-whole", "sub-models", "fewer-steps", "experiment"):
                    console.print(f"{label} round {report.round}: {event.message}", soft_wrap=True)

        yield show


def print_summaries(summaries: Sequence[Summary]) -> None:
    table = Table("method", caption="Accuracy is on the test set, over the last tenth of rounds.")
    for heading in "accuracy", "up", "down", "saving", "parameters", "FLOPs":
        table.add_column(heading, justify="right")
    for s in summaries:
        table.add_row(
            s.method,
            f"{s.accuracy:.2%}",
            decimal(s.bytes_up),
            decimal(s.bytes_down),
            f"{s.saving:.1f}x",
            f"{s.parameters:,}",
            "unknown" if s.flops is None else f"{s.flops:,}",
        )
    console.print(table)
