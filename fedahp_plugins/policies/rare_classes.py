"""An accuracy hardly moves when a rare class is lost, so watch the outputs that it is made from.

The server sees no labels. But a classifier's probabilities for a class add up to about the number
of its examples, and their squares mostly come from those examples.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from fedahp_plugins.structure.inputs import tensors_in

#: A class is rare with less than this much of an even share, and absent below half an example.
_RARE, _ABSENT = 0.2, 0.5


class Beliefs:
    """Each class's probabilities and their squares, summed over the examples in any order."""

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """The hook is global, since `evaluate` may save the model or load it into its own."""
        thread, size = threading.get_ident(), len([*model.modules()])

        def note(module: nn.Module, _: Any, output: Any) -> None:
            is_like = type(module) is type(model) and len([*module.modules()]) == size
            if is_like and threading.get_ident() == thread:
                self._add(output)

        with register_module_forward_hook(note):
            yield

    @property
    def has_rare(self) -> bool:
        return any(_rare(sums).any() for sums in self._sums.values())

    def move_to(self, other: Beliefs) -> float:
        """The largest relative change of the confidence in a class that is rare here."""
        moves = [0.0]
        for count in self._sums.keys() & other._sums.keys():
            ratios = (other._sums[count][1] / self._sums[count][1]).sqrt()
            moves += (ratios[_rare(self._sums[count])] - 1).abs().tolist()
        return max(moves)

    def _add(self, output: Any) -> None:
        for tensor in tensors_in(output):
            if tensor.is_floating_point() and tensor.dim() and tensor.numel():
                rows = _probabilities(tensor.detach().float())
                sums = torch.stack([rows.sum(0), rows.square().sum(0)]).cpu()
                self._sums[rows.shape[1]] = sums + self._sums.get(rows.shape[1], 0)
                return


def _probabilities(output: Tensor) -> Tensor:
    """A row for each example, token or pixel. A lone output decides between two classes."""
    rows = output[:, None] if output.dim() == 1 else output
    rows = rows.movedim(1 if rows.dim() > 3 else -1, -1).flatten(0, -2)
    are_logits = bool(rows.min() < 0 or rows.max() > 1)
    if rows.shape[1] > 1:
        return rows.softmax(1) if are_logits else rows
    rows = rows.sigmoid() if are_logits else rows
    return torch.cat([1 - rows, rows], 1)


def _rare(sums: Tensor) -> Tensor:
    return (sums[0] >= _ABSENT) & (sums[0] < _RARE * sums[0].mean())
