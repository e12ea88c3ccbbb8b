"""What clients say beside their updates: which tensors were sparse, and whose noise they raised."""

from __future__ import annotations

from typing import Any

from fedahp_plugins import Receipt, Run
from fedahp_plugins.codec.layout import Layout

NAME = "codec"


def _note(receipt: Receipt) -> tuple[list[Any], dict[Any, Any]]:
    """A faulty client may send nonsense."""
    match receipt.notes.get(NAME):
        case [list(sparse_ones), dict(levels)]:
            return sparse_ones, levels
    return [], {}


def raised(layout: Layout, receipt: Receipt) -> dict[str, int]:
    levels = _note(receipt)[1]
    return {
        name: level
        for index, name in enumerate(layout if levels else ())
        if type(level := levels.get(index)) is int and 0 <= level < 256
    }


def found_sparse(run: Run) -> dict[str, int]:
    """The tensors that most clients, by weight, found sparse; each with the dimension."""
    votes: dict[int, float] = {}
    for receipt in run.receipts:
        for code in {code for code in _note(receipt)[0] if type(code) is int}:
            votes[code] = votes.get(code, 0) + receipt.num_examples
    half, slots = sum(r.num_examples for r in run.receipts) / 2, list(run.layout.values())
    return {
        slots[code // 2].name: code % 2
        for code, weight in votes.items()
        if weight > half and 0 <= code < 2 * len(slots) and len(slots[code // 2].real_shape) > 1
    }
