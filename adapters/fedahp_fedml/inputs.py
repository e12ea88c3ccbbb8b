"""Example inputs for tracing the model, which a FedML job does not name."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_fedml.job import Job
from fedahp_fedml.switches import solution_of
from fedahp_plugins.structure.inputs import blank
from fedahp_plugins.structure.late import settled

logger = logging.getLogger("fedahp")


def example_inputs(job: Job, model: nn.Module) -> Any:
    """The first example of the first batch. As in FedML, all but its last item are inputs."""
    if job.example_inputs is not None:
        return job.example_inputs
    data = job.data
    sources = [data.test, data.train, *(data.local_test or {}).values()]
    sources += (data.local_train or {}).values()
    try:
        device = next(model.parameters()).device
        # A shuffling loader draws from the random numbers that the user's training will use.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            *features, _ = next(batch for s in sources if s is not None for batch in s)
            inputs = tuple(feature[:1].to(device) for feature in features)
            inputs = blank(inputs) if solution_of(job.args) else inputs
            ahp.copy_model(model).eval()(*inputs)
    except Exception as error:  # the user's loader and forward can raise anything
        logger.warning(
            "The model cannot be traced, so it is not pruned: the data set has no first batch of "
            "(inputs..., labels) that it runs on (%r). Pass FedAHPRunner example_inputs=(x,).",
            error,
        )
        return None
    return inputs


def settle_lazy_layers(job: Job) -> None:
    """Give them their shapes and first weights, which a trainer's state dict must have."""
    if any(map(nn.parameter.is_lazy, job.model.state_dict().values())):
        shaped = settled(ahp.copy_model(job.model), example_inputs(job, job.model), job.config.seed)
        job.model.load_state_dict(shaped.state_dict())
