"""Example inputs for tracing the model, which a FedML job does not name."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_fedml.job import Dataset


def example_inputs(data: Dataset, model: nn.Module) -> tuple[Any, ...]:
    """The first example of the first batch. As in FedML, all but its last item are inputs."""
    sources = [data.test, data.train, *(data.local_test or {}).values()]
    sources += (data.local_train or {}).values()
    device = next(model.parameters()).device
    try:
        # A shuffling loader draws from the random numbers that the user's training will use.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            *features, _ = next(batch for s in sources if s is not None for batch in s)
            inputs = tuple(feature[:1].to(device) for feature in features)
            ahp.copy_model(model).eval()(*inputs)
    except Exception as error:  # the user's loader and forward can raise anything
        raise ahp.ModelError(
            "Pruning traces the model, but the data set has no first batch of (inputs..., labels) "
            f"that it runs on ({error!r}). Pass FedAHPRunner(..., example_inputs=(x,))."
        ) from error
    return inputs
