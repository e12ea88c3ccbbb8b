"""Deal examples out to clients."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedahp_plugins import ConfigError

Indices = NDArray[np.int64]
_MIN_EXAMPLES = 2  # BatchNorm cannot train on one


def partition(
    labels: Indices, clients: int, kind: str, concentration: float, rng: np.random.Generator
) -> list[Indices]:
    """Each client's examples. Every example goes to exactly one client."""
    if len(labels) < _MIN_EXAMPLES * clients:
        raise ConfigError(
            f"{len(labels)} training examples are too few for {clients} clients, who need "
            f"{_MIN_EXAMPLES} each. Use fewer clients, or more data."
        )
    if kind == "iid":
        return np.array_split(rng.permutation(len(labels)), clients)
    classes = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    if kind == "two-class":
        shares = _two_classes(len(classes), clients, rng)
    else:
        shares = rng.dirichlet(np.full(clients, concentration), len(classes))
    dealt: list[list[int]] = [[] for _ in range(clients)]
    for examples, share in zip(classes, shares, strict=True):
        cuts = np.round(np.cumsum(share)[:-1] * len(examples)).astype(int)
        for own, part in zip(dealt, np.split(examples, cuts), strict=True):
            own.extend(part)
    for own in dealt:
        while len(own) < _MIN_EXAMPLES:
            own.append(max(dealt, key=len).pop())
    return [np.array(own) for own in dealt]


def partition_by_speed(
    labels: Indices,
    slowdowns: Sequence[float],
    slow_classes: int,
    deal: Callable[[Indices, int], list[Indices]],
) -> list[Indices]:
    """The last classes go to a like share of the clients, the slowest, and the rest to the rest."""
    classes, order = np.unique(labels), np.argsort(slowdowns, kind="stable")
    slow = round(len(order) * slow_classes / len(classes))
    if not 0 < slow < len(order):
        raise ConfigError(
            f"With {slow_classes} of {len(classes)} classes slow, the slow or the quick ones would "
            f"get none of the {len(order)} clients. Change slow_classes, or use more clients."
        )
    is_slow, shards = np.isin(labels, classes[-slow_classes:]), {}
    for clients, held in (order[:-slow], ~is_slow), (order[-slow:], is_slow):
        examples = np.flatnonzero(held)
        for client, own in zip(clients, deal(labels[examples], len(clients)), strict=True):
            shards[client] = examples[own]
    return [shards[client] for client in sorted(shards)]


def _two_classes(classes: int, clients: int, rng: np.random.Generator) -> NDArray[np.float64]:
    if 2 * clients < classes:
        raise ConfigError(
            f"{clients} clients with two classes each cannot cover {classes} classes. "
            "Use more clients, or another partition."
        )
    holds = np.zeros((classes, clients))
    for client in range(clients):  # the two classes with fewest holders, with ties drawn by lot
        holds[np.argsort(holds.sum(1) + rng.random(classes))[:2], client] = 1
    shares: NDArray[np.float64] = holds / holds.sum(1, keepdims=True)
    return shares
