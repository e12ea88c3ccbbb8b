"""One self-contained HTML page about a set of runs."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import accumulate

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedahp_plugins.lab.grouping import mean_and_spread
from fedahp_plugins.lab.logs import LoggedRun
from fedahp_plugins.lab.target import WINDOW

Groups = Mapping[str, Sequence[LoggedRun]]
Series = Callable[[LoggedRun], Sequence[float | None]]

_COLUMNS = {
    "score": ("score", ".4f"),
    "megabytes": ("MB moved", ",.2f"),
    "saving": ("times fewer bytes", ".1f"),
    "seconds": ("seconds", ",.1f"),
    "parameters": ("parameters", ",.0f"),
    "flops": ("FLOPs", ",.0f"),
    "seconds_to_target": ("seconds to the target", ",.1f"),
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #ddd; text-align: right }
td { white-space: nowrap }
th:first-child, td:first-child { text-align: left }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(21rem, 1fr)); gap: 1rem }
svg { width: 100%; height: auto } .swatch { font-size: 1.2em }
"""
_TIMING = """ The target is {target:.4g}, the dashed line. A run reaches it at the middle of
the first {window} scores in a row whose mean does."""
_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #000000 #882255 #999933 #777777"


def _colour(index: int) -> str:
    return _COLOURS.split()[index % 10]


def _rounds(run: LoggedRun) -> list[int]:
    return list(run.rounds)


def _megabytes(run: LoggedRun) -> list[float]:
    return [moved / 1e6 for moved in run.series("bytes_up", "bytes_down")]


def render(groups: Groups, target: float | None = None) -> str:
    score = " or ".join(sorted({str(run.metric) for runs in groups.values() for run in runs}))
    scores = LoggedRun.scores
    plots = [
        _plot(groups, "round", _rounds, score, scores),
        _plot(groups, "MB so far", lambda run: [*accumulate(_megabytes(run))], score, scores, "x"),
        _plot(groups, "seconds", LoggedRun.clock, score, scores, "x", target),
        _plot(groups, "round", _rounds, "MB in the round", _megabytes, "y"),
        _plot(groups, "round", _rounds, "FLOPs for one example", lambda run: run.series("flops")),
    ]
    timing = "" if target is None else _TIMING.format(target=target, window=WINDOW)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Federated runs</title><style>{_STYLE}</style>
<h1>Federated runs</h1>
<p>Mean ± standard deviation over seeds. The score is {escape(score)}, averaged over the last tenth
of the rounds. Bytes count both directions, against the whole model in float32. A round's seconds
are its slowest client's plus the server's.{timing}</p>
{_summary(groups, target)}
<h2>Curves</h2>
<p>One line for each run, coloured as in the table. ▼ marks a prune, ▲ its undoing.</p>
<div class="plots">{"".join(plots)}</div>
<h2>Layer widths at the end</h2>{_widths(groups)}
</html>
"""


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def _summary(groups: Groups, target: float | None) -> str:
    rows = []
    for index, (label, runs) in enumerate(groups.items()):
        row = [f'<span class="swatch" style="color:{_colour(index)}">■</span> {escape(label)}']
        row.append(str(len(runs)))
        columns = mean_and_spread(runs, target)
        for name, (mean, spread) in columns.items():
            form = _COLUMNS[name][1]
            missing = "not reached" if name == "seconds_to_target" else "unknown"
            text = missing if math.isnan(mean) else format(mean, form)
            row.append(text + (f" ± {spread:{form}}" if spread else ""))
        rows.append(row)
    return _table(["method", "runs", *(_COLUMNS[name][0] for name in columns)], rows)


def _widths(groups: Groups) -> str:
    pruned = {label: w for label, runs in groups.items() if any(w := [r.widths() for r in runs])}
    layers = dict.fromkeys(name for widths in pruned.values() for one in widths for name in one)
    rows = [
        [
            escape(layer),
            *(", ".join(str(one.get(layer, "whole")) for one in w) for w in pruned.values()),
        ]
        for layer in layers
    ]
    return _table(["layer", *map(escape, pruned)], rows) if rows else "<p>No run was pruned.</p>"


def _plot(
    groups: Groups,
    x_label: str,
    xs: Series,
    y_label: str,
    ys: Series,
    log: str = "",
    level: float | None = None,
) -> str:
    with rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}):
        figure = Figure((4, 3), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        for index, runs in enumerate(groups.values()):
            for run in runs:
                _draw(axes, run, xs(run), ys(run), _colour(index), "-:"[index // 10 % 2])
        if level is not None:
            axes.axhline(level, color="grey", linestyle="--", linewidth=0.8)
        if log:
            axes.set(**{f"{log}scale": "log"})
            axis = axes.xaxis if log == "x" else axes.yaxis
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.grid(alpha=0.3)
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _draw(
    axes: Axes,
    run: LoggedRun,
    xs: Sequence[float | None],
    ys: Sequence[float | None],
    colour: str,
    line: str,
) -> None:
    points = [
        (x or 0, y, r) for x, y, r in zip(xs, ys, run.rounds.values(), strict=True) if y is not None
    ]
    axes.plot([p[0] for p in points], [p[1] for p in points], line, color=colour, linewidth=1.2)
    for x, y, record in points:
        for event in record["events"]:
            if marker := {"prune": "v", "restore": "^"}.get(event["kind"]):
                axes.plot(x, y, marker, color=colour)
