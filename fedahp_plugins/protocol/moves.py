"""The rounds that a reader missed in subspaces, each coded in the layout of its time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedahp_plugins.codec.layout import Layout, Slot
from fedahp_plugins.codec.subspace import Move, advance, read_moves
from fedahp_plugins.codec.tensors import Quantised
from fedahp_plugins.protocol.layouts import unpack_selection


def replay(
    walk: Mapping[str, Quantised], rounds: Iterable[Sequence[Any]], layout: Layout, seed: int
) -> dict[str, Quantised]:
    """Each round is its number, its selection unless that is `layout`'s, and its coded moves."""
    missed: dict[str, list[tuple[Slot, Move]]] = {}
    for number, selection, coded in rounds:
        then = layout if selection is None else unpack_selection(selection, layout)
        for name, move in read_moves(coded, then, seed, number).items():
            missed.setdefault(name, []).append((then[name], move))
    return {name: advance(walk.get(name), moves, layout[name]) for name, moves in missed.items()}
