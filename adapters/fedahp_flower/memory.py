"""Keep what a strategy remembers in line with our start, prunes and checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as current

import fedahp_plugins as ahp
from fedahp_flower.arrays import Naming

_ADAPTIVE = (current.FedAdagrad, current.FedAdam, current.FedYogi)
_OPTIMIZERS = (*_ADAPTIVE, current.FedAvgM, legacy.FedAvgM, legacy.FedOpt)
#: Where Flower's optimizers keep the weights that the next update applies to.
_WEIGHTS = ("current_arrays", "current_weights", "initial_parameters")
#: Where they keep each moment: its name in our checkpoints, and its sign there.
_MOMENTS = {
    "m_t": ("flower-optimizer/first", 1),
    "v_t": ("flower-optimizer/second", 1),
    "momentum_vector": ("flower-optimizer/momentum", -1),
}
_ZERO = torch.zeros(())


def align(strategy: object, weights: ArrayRecord, initial: ArrayRecord | None) -> None:
    """Give `weights` to an optimizer, and to any attribute that holds the `initial` arrays.

    A rule would otherwise take the rounding of the start, or a prune, for an update.
    """
    start = None if initial is None else initial.to_numpy_ndarrays()
    for name, value in list(vars(strategy).items()):
        is_stock = isinstance(strategy, _OPTIMIZERS) and name in _WEIGHTS and value is not None
        if is_stock or (start is not None and _holds(value, start)):
            setattr(strategy, name, _in_form_of(value, weights))


@contextmanager
def moments(strategies: Iterable[Any], run: ahp.Run, naming: Naming) -> Iterator[None]:
    """Between rounds an optimizer's moments are the run's companions, which follow the model."""
    optimizer = next((s for s in strategies if isinstance(s, _OPTIMIZERS)), None)
    kinds = {name: kind for name, kind in _MOMENTS.items() if hasattr(optimizer, name)}
    layout, whole = run.layout, run.layout.select({})
    owners = {name: slot.name for slot in layout.values() for name in (slot.name, *slot.aliases)}
    for attribute, (key, sign) in kinds.items():
        if key in run.companions:
            kept = layout.move(run.companions[key], whole)
            # A scalar zero serves an array that has no moment, whatever its shape.
            arrays = [(sign * kept.get(owners.get(n, n), _ZERO)).numpy() for n in naming.names]
            by_key = dict(zip(naming.keys, arrays, strict=True))
            setattr(optimizer, attribute, by_key if isinstance(optimizer, _ADAPTIVE) else arrays)
    yield
    for attribute, (key, sign) in kinds.items():
        if value := getattr(optimizer, attribute):
            arrays = [value[k] for k in naming.keys] if isinstance(value, Mapping) else value
            state = {
                name: sign * torch.from_numpy(np.asarray(array)).to(layout[name].work_dtype)
                for name, array in zip(naming.names, arrays, strict=True)
                if name in layout and layout[name].role != "exact"
            }
            run.companions[key] = whole.move(state, layout)


def _holds(value: object, arrays: list[Any]) -> bool:
    if isinstance(value, Parameters):
        value = parameters_to_ndarrays(value)
    items = list(value.values()) if isinstance(value, ArrayRecord | dict) else value
    if not isinstance(items, list) or len(items) != len(arrays):
        return False
    items = [item.numpy() if isinstance(item, Array) else item for item in items]
    # Zeros are as likely to be a moment, and as weights they need no rounding.
    return any(array.any() for array in arrays) and all(
        isinstance(item, np.ndarray) and np.array_equal(item, array)
        for item, array in zip(items, arrays, strict=True)
    )


def _in_form_of(old: object, record: ArrayRecord) -> object:
    if isinstance(old, ArrayRecord):
        return record.copy()
    arrays = record.to_numpy_ndarrays()
    if isinstance(old, dict):
        return dict(zip(old, arrays, strict=True))
    return ndarrays_to_parameters(arrays) if isinstance(old, Parameters) else arrays
