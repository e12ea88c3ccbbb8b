"""A client's training, the same in the simulator and over gRPC."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import fedahp_plugins as ahp
from fedahp_fedml.job import Job


def train(job: Job, trainer: Any, client: ahp.Client, data: Any, size: int) -> bytes | str:
    """Train on the loaded download. Gives the upload, or the reason why there is none."""
    with ahp.GradientMeter() as meter:
        trainer.on_before_local_training(data, job.device, job.args)
        result = trainer.train(data, job.device, job.args)
        trainer.on_after_local_training(data, job.device, job.args)
    # FedML asks `train` for no loss, but one that it returns helps to size the upload.
    is_loss = isinstance(result, float) or (isinstance(result, Tensor) and result.dim() == 0)
    try:
        return client.send(
            trainer.get_model_params(),
            num_examples=size,
            loss=result if is_loss else None,
            grad_norm=meter.mean,
        )
    except ahp.MessageError as error:
        return str(error)
