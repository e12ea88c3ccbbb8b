"""The hook specification: all that a method can decide, in the order in which a round asks.

A plugin is an object with a `name` and any of these methods, each marked `@hookimpl`. A method
lists only the arguments that it uses. Plugins run in order: the method's own, those in
`Config.plugins`, then those passed as objects; `tryfirst` and `trylast` move one to either end.

`state` is a dict that belongs to the plugin, on the server or on one client. It is saved with
them, so it may hold numbers, text, bytes, tensors, and lists and dicts of those. Replace a tensor
that is in it, and never edit one in place: that is how a failed round can be undone.
A client's `companions` are as `run.companions`: named sets of per-weight tensors, which follow
prunes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from fedahp_plugins.codec.layout import Layout, Tensors
    from fedahp_plugins.server.run import Run
    from fedahp_plugins.values import Aggregation, Broadcast, Download, Publication, State, Update

PROJECT = "fedahp"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)
"""The decorator for a plugin's hooks."""


@hookspec
def on_start(run: Run, state: State) -> None:
    """Server: it has just been built. Raise here to refuse a run before it costs anything."""


@hookspec
def on_broadcast(run: Run, broadcast: Broadcast, state: State) -> None:
    """Server: decide what one client gets.

    To run on that client too, put an entry under the plugin's name in `broadcast.settings`.
    """


@hookspec
def on_client_receive(
    download: Download, settings: Any, state: State, companions: dict[str, Tensors]
) -> None:
    """Client: decide what it trains from."""


@hookspec
def on_client_update(
    update: Update, received: Tensors, settings: Any, state: State, companions: dict[str, Tensors]
) -> None:
    """Client: decide what is sent back, and how precisely."""


@hookspec
def on_client_sent(
    tensors: dict[str, Tensors], settings: Any, state: State, companions: dict[str, Tensors]
) -> None:
    """Client: the upload is coded. `tensors` are the update's, as the server will decode them."""


@hookspec
def on_select(layout: Layout, received: Tensors, note: Any, state: State) -> Tensors | None:
    """Both sides: return masks of the entries that travel, so that no indices need to.

    It runs if the plugin left a note in `update.notes`, and must give the same masks on any
    machine. An entry travels if every plugin's mask for its tensor has it.
    """


@hookspec
def on_aggregate(run: Run, aggregation: Aggregation, state: State) -> None:
    """Server: turn the uploads into the next weights. It is skipped if none arrived.

    The plugin's attribute `needs` says what must be accurate for it: each of the "updates", their
    "mean", or "nothing". Without it, the first round shows which.
    """


@hookspec
def on_publish(run: Run, aggregation: Aggregation, state: State) -> Publication | None:
    """Server: quantise the next weights for the clients. The last plugin to answer decides."""


@hookspec
def on_round_end(run: Run, state: State) -> None:
    """Server: act between rounds, once the new model has been scored."""


@hookspec
def on_prune(run: Run, before: dict[str, Any], state: State) -> None:
    """Server: channels were just removed, at a plugin's or the user's word.

    `before` can be kept in `state`, and given to `run.regrow` or `run.roll_back`.
    """


@hookspec
def on_finish(run: Run, state: State) -> None:
    """Server: the user has asked for the final model."""
