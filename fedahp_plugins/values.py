"""The values that pass through the hooks, in the order of a round."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from fedahp_plugins.codec.layout import Layout, Tensors

if TYPE_CHECKING:
    from fedahp_plugins.codec.tensors import Quantised
    from fedahp_plugins.structure.channels import Kept

ClientId = str | int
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


@dataclass
class Update:
    """One client's result: on the client before it is coded, on the server after decoding."""

    client_id: ClientId | None
    round: int
    layout: Layout
    num_examples: int
    loss: float | None
    grad_norm: float
    #: Training time, as the client reports it.
    seconds: float
    metrics: dict[str, float]
    #: Trained minus received, for each trainable tensor. Each is made when it is first read.
    deltas: Tensors = field(default_factory=dict)
    #: The new value of each buffer.
    buffers: Tensors = field(default_factory=dict)
    #: By plugin name: data that travels with the update, for `on_select` and `on_aggregate`.
    notes: dict[str, Any] = field(default_factory=dict)
    #: Which entries travel, as `on_select` derived them. A tensor with no mask travels whole.
    masks: Tensors = field(default_factory=dict)
    #: Client side: deltas to compress, each with the error to allow, as a multiple of its energy.
    noise: dict[str, float] = field(default_factory=dict)
    #: Client side: deltas that a plugin has quantised itself. They replace those in `deltas`.
    quantised: dict[str, Quantised] = field(default_factory=dict)
    #: Client side: the same for this run's seed, round and client on every host.
    seed: int = 0


@dataclass(frozen=True)
class Receipt:
    """Server side: what is known of an accepted upload without decoding it."""

    client_id: ClientId
    num_examples: int
    loss: float | None
    grad_norm: float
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

    receipts: list[Receipt]
    #: Decodes the uploads one at a time, in the order of `receipts`, which is that of their ids.
    updates: Callable[[], Iterator[Update]]
    #: The exact weights before this round.
    previous: Tensors
    #: The next exact weights. Replace entries; never edit a tensor in place.
    weights: Tensors
    #: With the codec: each tensor's download step, as a multiple of its RMS change so far.
    grid_steps: dict[str, float] = field(default_factory=dict)
    #: With the codec: clients get a tensor plus this share of the round's change to it again.
    leads: dict[str, float] = field(default_factory=dict)
