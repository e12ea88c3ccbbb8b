"""How strongly each feature that a linear layer reads fires on the example inputs."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedahp_plugins.structure.copies import copy_model, make_eager
from fedahp_plugins.structure.inputs import run

#: The examples may be few, so each feature starts with this many tokens of average activity.
_PRIOR_TOKENS = 2


def activity(model: nn.Module, inputs: Any, keys: Collection[str]) -> dict[str, Tensor]:
    """For those of these weights that the pass reaches: each input's mean square, over the mean."""
    scratch, found = make_eager(copy_model(model, share_parameters=True)).eval(), {}

    def note(key: str, _: nn.Module, given: tuple[Tensor, ...]) -> None:
        squares = given[0].float().square().reshape(-1, given[0].shape[-1]).cpu()
        if 0 < squares.mean() < torch.inf:
            total = squares.sum(0) / squares.mean()
            found[key] = (total + _PRIOR_TOKENS) / (len(squares) + _PRIOR_TOKENS)

    for key in keys:
        scratch.get_submodule(key.rpartition(".")[0]).register_forward_pre_hook(partial(note, key))
    # The user's forward can raise anything, as on inputs from another device.
    with suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
        run(scratch, inputs)
    return found
