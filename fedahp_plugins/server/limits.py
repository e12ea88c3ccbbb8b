"""Take a client's word on how large a model it can hold, if any sub-model is that small."""

from __future__ import annotations

from fedahp_plugins.errors import ModelError
from fedahp_plugins.methods import METHODS
from fedahp_plugins.server.run import Run


def set_limit(run: Run, client: str, limit: int | None) -> None:
    limits = run.progress.limits
    if limit is not None and limit < run.layout.parameters:
        _require_fit(run, client, limit)
    if limit != limits.get(client):
        others = {key: own for key, own in limits.items() if key != client}
        run.progress.limits = others if limit is None else others | {client: limit}


def _require_fit(run: Run, client: str, limit: int) -> None:
    problem = f"Client {client} can hold {limit:,} of the {run.layout.parameters:,} parameters"
    if run.config.is_summed:
        raise ModelError(f"{problem}, and under privacy all train one model. Leave it out.")
    if METHODS[run.config.method].own_coding:
        raise ModelError(
            f"{problem}, and the method '{run.config.method}' has no sub-models. Choose another."
        )
    groups = run.channels.groups
    thinnest = {name: alive[: groups[name].least] for name, alive in run.kept.items()}
    least = run.channels.layout(thinnest).parameters
    if least > limit:
        whole = next(iter(run.channels.left_whole.items()), None)
        reason = f" ({whole[0]} is left whole: {whole[1]})" if whole else ""
        raise ModelError(
            f"{problem}, and the smallest sub-model has {least:,}{reason}. Raise its "
            "max_parameters, or leave it out of the run."
        )
