"""How long clients stay away, which decides what a download in a subspace costs."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from fedahp_plugins import Receipt
from fedahp_plugins.values import State

_MAX_MARKED = 4096


def rounds_between_visits(state: State, receipts: Sequence[Receipt]) -> float:
    """The fleet's size is estimated from how many come back (Schnabel's mark and recapture)."""
    marked = np.frombuffer(state.get("marked", b""), "<u4")
    ids = np.array([zlib.crc32(str(receipt.client_id).encode()) for receipt in receipts], "<u4")
    known = np.isin(ids, marked)
    state["pairs"] = state.get("pairs", 0) + len(ids) * len(marked)
    state["returns"] = state.get("returns", 0) + int(known.sum())
    state["marked"] = np.concatenate([marked, ids[~known]])[:_MAX_MARKED].tobytes()
    fleet: float = state["pairs"] / (state["returns"] + 1)
    return max(fleet / len(ids), 1.0)
