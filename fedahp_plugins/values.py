"""The values that pass through the hooks, in the order of a round."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from fedahp_plugins.codec.factors import Factors
    from fedahp_plugins.codec.layout import Layout, Tensors
    from fedahp_plugins.codec.subspace import Move, Subspace
    from fedahp_plugins.codec.tensors import Quantised
    from fedahp_plugins.structure.channels import Kept

ClientId = str | int
"""A client's name. 7 and "7" are one client."""
Purpose = Literal["train", "evaluate"]
#: A plugin's own memory on one side. It is saved with the server or the client.
State = dict[str, Any]


@dataclass
class Broadcast:
    """Server side: what one client is about to get."""

    client_id: ClientId
    purpose: Purpose
    #: The version of the model that this client is known to hold, if any.
    held_version: int | None
    #: By plugin name: data for that plugin's client-side hooks, which run only if it has an entry.
    settings: dict[str, Any] = field(default_factory=dict)
    #: For a sub-model: the channels to keep, in the groups that are to be narrower.
    kept: Kept = field(default_factory=dict)
    #: If False, trained weights are left out, and a plugin's client side must supply them.
    send_weights: bool = True
    #: Whether the client is to measure its gradient norm, and send it.
    wants_grad_norm: bool = False
    #: Named sets of per-weight tensors to send through the codec, in the server's layout.
    tensors: dict[str, Tensors] = field(default_factory=dict)
    #: The error to allow in those, by weight name, as in `Update.noise`.
    noise: dict[str, float] = field(default_factory=dict)


@dataclass
class Download:
    """Client side: what has arrived."""

    round: int
    purpose: Purpose
    layout: Layout
    #: The server's weights, from which the update is measured. Add what it left out; edit none.
    weights: Tensors
    #: Tensors to train from in place of the server's.
    train_from: Tensors = field(default_factory=dict)
    #: `Broadcast.tensors`, in this client's layout.
    tensors: dict[str, Tensors] = field(default_factory=dict)
    #: The share of each pass over its data that `budgeted` is to give the client.
    steps: float = 1.0


@dataclass
class Update:
    """One client's result: on the client before it is coded, on the server after decoding."""

    client_id: ClientId | None
    round: int
    layout: Layout
    num_examples: float
    loss: float | None
    #: None unless a plugin set `Broadcast.wants_grad_norm`.
    grad_norm: float | None
    #: Training time, as the client reports it.
    seconds: float
    metrics: dict[str, float]
    #: Trained minus received, for each trainable tensor and each frozen one that changed.
    deltas: Tensors = field(default_factory=dict)
    #: The new value of each buffer.
    buffers: Tensors = field(default_factory=dict)
    #: By plugin name: data that travels with the update, for `on_select` and `on_aggregate`.
    notes: dict[str, Any] = field(default_factory=dict)
    #: Which entries travel, as `on_select` derived them. A tensor with no mask travels whole.
    masks: Tensors = field(default_factory=dict)
    #: Client side: deltas to compress, each with the error to allow, as a multiple of its energy.
    noise: dict[str, float] = field(default_factory=dict)
    #: Client side: those of them to project on this round's subspace, each with its dimension.
    widths: dict[str, int] = field(default_factory=dict)
    #: Client side: deltas that a plugin has quantised itself. They replace those in `deltas`.
    quantised: dict[str, Quantised] = field(default_factory=dict)
    #: Client side: the same for this run's seed, round and client on every host.
    seed: int = 0
    #: Named sets of per-weight tensors that travel through the codec, as precisely as the deltas.
    tensors: dict[str, Tensors] = field(default_factory=dict)
    #: Server side: the subspace and coordinates of a delta, or None if it did not come as such.
    projection: Callable[[str], tuple[Subspace, Tensor] | None] = lambda _: None
    #: Client side: the share of its usual steps that it took, and the least that it could take.
    steps: float = 1.0
    least_steps: float = 1.0


@dataclass(frozen=True)
class Receipt:
    """Server side: what is known of an accepted upload without decoding it."""

    client_id: ClientId
    num_examples: float
    loss: float | None
    #: None unless a plugin set `Broadcast.wants_grad_norm`.
    grad_norm: float | None
    metrics: dict[str, float]
    notes: dict[str, Any]
    train_seconds: float
    #: From download to upload.
    total_seconds: float
    bytes_down: int
    bytes_up: int
    #: The sub-model that it trained, as in `Broadcast.kept`.
    kept: Kept


@dataclass
class Aggregation:
    """Server side: the round's uploads, and the model that they are becoming."""

    layout: Layout
    receipts: list[Receipt]
    #: Decodes the uploads one at a time, in the order of `receipts`, which is that of their ids.
    updates: Callable[[], Iterator[Update]]
    #: The exact weights before this round.
    previous: Tensors
    #: The next exact weights. Replace entries; never edit a tensor in place.
    weights: Tensors
    #: The weighted mean of each set in `Update.tensors`.
    tensors: dict[str, Tensors] = field(default_factory=dict)
    #: For each delta, its squared norm in each upload that had it, by the upload's position.
    energies: dict[str, dict[int, float]] = field(default_factory=dict)
    #: The mean update's coordinates, for the deltas that all uploads had in one subspace.
    projections: dict[str, tuple[Subspace, Tensor]] = field(default_factory=dict)
    #: The weighted mean, whatever later plugins make of `weights`.
    mean: Tensors = field(default_factory=dict)
    #: How often `updates` has been called.
    passes: int = 0

    def models(self) -> Iterator[tuple[Receipt, Tensors]]:
        """Each client's whole model. What it did not send or train is as in `previous`."""
        for receipt, update in zip(self.receipts, self.updates(), strict=True):
            model = dict(self.previous)
            for name, delta in update.deltas.items():
                model[name] = model[name] + update.layout[name].move(delta, self.layout[name])
            for name, value in update.buffers.items():
                model[name] = update.layout[name].move(value, self.layout[name], model[name])
            yield receipt, model


@dataclass(frozen=True)
class Publication:
    """Server side: how clients get the next weights. A tensor in neither part travels as it is."""

    #: The tensor's whole offset from `run.quantised.under_grid(name)`.
    grid: dict[str, Quantised] = field(default_factory=dict)
    #: This round's change in a subspace. The exact weights then become the published ones.
    moves: dict[str, Move] = field(default_factory=dict)
    #: For the report.
    noise: float | None = None
    noise_cost: float | None = None
    #: For a tensor in `grid`: a low-rank part of that offset, which `grid` then leaves out.
    factors: dict[str, Factors] = field(default_factory=dict)
