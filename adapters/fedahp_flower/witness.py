"""Tell whether a reply holds the weights as the optimizer left them.

If not, `LocalDpMod` or the app itself may have added noise, which a gradient norm would bypass.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

import fedahp_plugins as ahp

_ENTRIES = 64


class Witness:
    """Within `with`, keeps a few entries of each tensor that this thread's optimizer stepped."""

    def __init__(self, client: ahp.Client) -> None:
        self._wanted = client.wants_grad_norm
        self._thread = threading.get_ident()
        self._samples: list[Tensor] = []

    def __enter__(self) -> Witness:
        self._hook = register_optimizer_step_post_hook(self._look) if self._wanted else None
        return self

    def __exit__(self, *_: object) -> None:
        if self._hook:
            self._hook.remove()

    def saw(self, state: Mapping[str, Tensor]) -> bool:
        """Whether each tensor of the last step is in `state`, unchanged."""
        if not self._samples:
            return False
        sent = {_text(_sample(tensor)) for tensor in state.values()}
        return all(_text(sample) in sent for sample in self._samples)

    def _look(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if threading.get_ident() == self._thread:
            stepped = (p for group in optimizer.param_groups for p in group["params"])
            self._samples = [_sample(p) for p in stepped if p.grad is not None]


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:_ENTRIES].clone()


def _text(sample: Tensor) -> str:
    return str(sample.tolist())
