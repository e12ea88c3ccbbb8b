"""A node's reply under secure aggregation or central privacy: one vector, and nothing of ours."""

from __future__ import annotations

from collections.abc import Mapping
from logging import WARNING
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.common import log

from fedahp_flower import envelope
from fedahp_plugins.codec.vector import Vector, write_vector


def as_record(vector: Vector, notes: Mapping[str, Any]) -> ArrayRecord:
    """SecAgg+ takes plain numbers, and rounds them itself."""
    return (
        ArrayRecord([vector]) if notes.get("secure") else envelope.as_record(write_vector(vector))
    )


def warn_of_the_range(vector: Vector, weight: float, context: Context) -> None:
    """SecAgg+ clips in silence. Only the node may know of it."""
    state: Any = context.state.config_records.get("secaggplus_state")
    peak = np.abs(vector).max(initial=0) * weight
    if state and peak > state["clipping_range"] * state["max_weight"]:
        log(WARNING, "FedAHP: SecAgg+ will clip this update. Raise max_weight or clipping_range.")
