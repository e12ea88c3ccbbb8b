"""`fedahp report`."""

from __future__ import annotations

import csv
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from fedahp_plugins import ConfigError
from fedahp_plugins.files import replacing
from fedahp_plugins.lab.grouping import grouped, mean_and_spread, target_of
from fedahp_plugins.lab.logs import read_runs
from fedahp_plugins.lab.page import render


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", type=Path, help="run logs, or folders that hold them")
    parser.add_argument("--out", type=Path, default="report.html", help="the CSV goes beside it")
    parser.add_argument(
        "--target-accuracy", type=float, help="to time the runs to; default: FedAvg's less a point"
    )


def main(arguments: Namespace) -> None:
    write_report(arguments.logs, arguments.out, arguments.target_accuracy)


def write_report(logs: Sequence[Path], page: Path, target: float | None = None) -> None:
    if page.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"The report is a web page, and would overwrite {page}. End it in .html.")
    groups = grouped(read_runs(logs))
    target = target_of(groups) if target is None else target
    with replacing(page) as partial:
        partial.write_text(render(groups, target), encoding="utf-8")
    rows = []
    for label, runs in groups.items():
        row: dict[str, object] = {"method": _as_text(label), "runs": len(runs)}
        row["metric"] = _as_text(runs[0].metric or "")
        for name, (mean, spread) in mean_and_spread(runs, target).items():
            row |= {name: "" if math.isnan(mean) else mean, f"{name}_sd": spread}
        rows.append(row)
    table = page.with_suffix(".csv")
    with replacing(table) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    print(f"Wrote {page} and {table}")


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
