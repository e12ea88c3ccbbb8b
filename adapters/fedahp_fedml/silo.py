"""A client's training and export, the same in the simulator and across silos."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedahp_fedml.job import Job
from fedahp_fedml.privacy import upload_of
from fedahp_fedml.switches import solution_of
from fedahp_fedml.weights import Weights
from fedahp_plugins.hosting.turn import Reply, Turn
from fedahp_plugins.structure.export import export_or_warn


def train(job: Job, weights: Weights, turn: Turn, data: Any, size: int, tell_loss: bool) -> Reply:
    """Train on the loaded download."""
    trainer = weights.owner
    weights.renew_optimizers()
    with turn.training():
        trainer.on_before_local_training(data, job.device, job.args)
        result = trainer.train(data, job.device, job.args)
        trainer.on_after_local_training(data, job.device, job.args)
    if turn.client.wants_vector:
        return upload_of(turn.client, trainer.get_model_params(), size)
    if solution_of(job.args) or job.config.privacy == "local":  # these would go around its noise
        turn.grad_norm = result = None
    # FedML asks `train` for no loss, but some methods can use one that it returns.
    is_loss = isinstance(result, float) or (isinstance(result, Tensor) and result.dim() == 0)
    loss = result if is_loss and tell_loss else None
    return turn.reply(trainer.get_model_params(), num_examples=size, loss=loss)


def export(folder: str, model: nn.Module, inputs: Any, client_id: object) -> None:
    """A model with this client's local layers."""
    export_or_warn(model, inputs, Path(folder, f"client-{client_id}"))
