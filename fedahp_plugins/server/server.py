"""The server: a round reads from `begin_round` down to `end_round`."""

from __future__ import annotations

import logging
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import nn

from fedahp_plugins.codec import heap
from fedahp_plugins.codec.arrays import Arrays
from fedahp_plugins.codec.layout import Tensors, require_keys
from fedahp_plugins.codec.lazy import view
from fedahp_plugins.codec.vector import VectorLayout
from fedahp_plugins.config import Config
from fedahp_plugins.errors import ConfigError, FedAHPError, MessageError, PluginError, UsageError
from fedahp_plugins.files import PathLike
from fedahp_plugins.methods import plugin_names
from fedahp_plugins.plugins import Plugins
from fedahp_plugins.protocol.greeting import Greeting
from fedahp_plugins.protocol.messages import RUN_BYTES
from fedahp_plugins.report import RoundReport, Totals
from fedahp_plugins.scoring import as_metrics, pooled, score_of
from fedahp_plugins.server import checkpoint
from fedahp_plugins.server.exchanges import Exchanges
from fedahp_plugins.server.limits import set_limit
from fedahp_plugins.server.run import Run, Traffic
from fedahp_plugins.server.shared_model import SharedModel
from fedahp_plugins.server.views import view_of
from fedahp_plugins.values import Aggregation, ClientId, Publication, Purpose, Update

Evaluate = Callable[[Any], Any]
logger = logging.getLogger("fedahp")
#: A run stops after so many rounds that left clients out, if none has had an upload.
_ROUNDS_IN_VAIN = 3


class Server:
    """Trains a copy of `model` with clients, exchanging only bytes.

    `model` is a module, or a mapping or list of arrays. `example_inputs` is a tuple of arguments
    for `forward`, or a dict of them; without them nothing is pruned. With `paddable`,
    only layers whose zero-padded form computes and trains the same are pruned: for hosts whose
    users load weights into their original model class. A host's `attachment` is saved and
    restored with each checkpoint.
    """

    def __init__(
        self,
        model: nn.Module | Arrays,
        example_inputs: Any = None,
        config: Config | None = None,
        plugins: Iterable[object] = (),
        *,
        paddable: bool = False,
        attachment: checkpoint.Attachment | None = None,
    ) -> None:
        if not isinstance(config, Config | None):
            raise ConfigError(f"config is a {type(config).__name__}. Pass Config(**options).")
        self.config = config or Config()
        self._plugins = Plugins([*plugin_names(self.config), *plugins])
        self._shared = SharedModel(
            view_of(model, example_inputs, self.config, paddable), self.config
        )
        #: What server-side plugins see. Adapters read it too.
        self.run = Run(self._shared, self.config, self._plugins)
        self._run_id = os.urandom(RUN_BYTES)
        self._exchanges = Exchanges(self.run, self._shared, self._plugins, self._run_id)
        self._cohort: set[str] | None = None
        self._aggregated = self._finished = False
        self._left_out: list[str] = []
        self._attachment = attachment
        if self.config.checkpoint and Path(self.config.checkpoint).exists():
            self._restore(self.config.checkpoint, asked=False)
            self.run.say("resume", f"resumed after round {self.run.round} from the checkpoint")
        elif self.config.checkpoint:
            self.save(self.config.checkpoint)  # a bad path should fail now, not after a round
        self._plugins.call("on_start", run=self.run)

    @property
    def model(self) -> Any:
        """The current model, as clients get it, of the kind that was given. Do not change it."""
        return self._shared.view.model

    @property
    def totals(self) -> Totals:
        """The rounds, uploads and bytes so far."""
        return Totals(**self.run.progress.totals)

    def greet(self, client_id: ClientId, greeting: bytes) -> None:
        """Take a `Client.greeting`: the starting weights that the client has will not travel.

        From now on it gets no more than its `max_parameters`. If no sub-model is that small, this
        raises a `ModelError`.
        """
        key, said = str(_plain_id(client_id)), Greeting.unseal(greeting)
        set_limit(self.run, key, said.max_parameters)
        self._exchanges.downloads.greet(key, set(said.checksums))
        self.run.traffic.up += len(greeting)

    def begin_round(self, client_ids: Iterable[ClientId]) -> None:
        """Open a round for this cohort."""
        self._require_between_rounds("begin_round")
        cohort = _cohort_of(client_ids)
        self.run.progress.round += 1
        self.run.cohort, self.run.receipts, self.run.previews = cohort, [], []
        self.run.publication, self.run.metrics = Publication(), {}
        self._cohort, self._finished = set(map(str, cohort)), False

    def send(self, client_id: ClientId) -> bytes:
        """One client's download. Asking again gives one that needs nothing from earlier ones."""
        return self._exchanges.send([self._member(client_id, "send")], "train")

    def send_cohort(self) -> bytes:
        """One download for the whole cohort, for a host that can only broadcast."""
        self._require_training("send_cohort")
        return self._send_to(self.run.cohort, "train")

    def revise(self, previews: Mapping[ClientId, bytes]) -> dict[ClientId, bytes]:
        """The optional second exchange: each `Client.preview` in, each `Client.revise` out."""
        for client_id, preview in previews.items():
            self._exchanges.accept_preview(self._member(client_id, "revise"), preview)
        return {client_id: self._exchanges.revision(client_id) for client_id in previews}

    def receive(self, client_id: ClientId, upload: bytes, seconds: float | None = None) -> None:
        """Take an upload, or raise a `FedAHPError` and stay unchanged."""
        if seconds is not None and not 0 <= seconds < math.inf:
            raise UsageError(f"seconds is {seconds}. Give the time since the download, or None.")
        if self._aggregated:
            raise MessageError(f"The upload from client {client_id!r} is late. It was dropped.")
        try:
            self._exchanges.accept_upload(_plain_id(client_id), upload, seconds)
        except FedAHPError as error:
            self._left_out.append(str(error))
            raise

    @property
    def vector_layout(self) -> VectorLayout:
        """Under the option `privacy`, once a download is sent: this round's vectors' `length`."""
        return self._exchanges.vector_layout()

    def receive_mean(
        self,
        client_ids: Iterable[ClientId],
        mean: Any,
        *,
        noise: float = 0.0,
        upload_bytes: int | None = None,
    ) -> None:
        """In place of `receive`: the weighted mean of these clients' `Client.send_vector`.

        `noise` is the standard deviation of any privacy noise in its entries, under which ours can
        hide. `upload_bytes` is what one vector took on the way; by default 4 for each entry.
        """
        clients = [self._member(client, "receive_mean") for client in _cohort_of(client_ids)]
        if not clients or not 0 <= noise < math.inf:
            raise UsageError("A mean needs at least one client, and a noise of 0 or more.")
        self._exchanges.accept_mean(clients, mean, float(noise), upload_bytes)

    def leave_out(self, client_id: ClientId, reason: str) -> None:
        """Say why a client has no upload. A run that never gets one stops with these reasons."""
        self._left_out.append(reason)
        message = f"client {client_id} is left out of this round: {reason}"
        self.run.say("left-out", message, client=client_id)

    def count_bytes(self, up: int = 0, down: int = 0) -> None:
        """Add traffic that went around our messages, and would have without us too."""
        self.run.traffic.up += up
        self.run.traffic.down += down
        self.run.traffic.float32 += up + down

    def aggregate(self) -> None:
        """The first half of `end_round`, for a host whose clients score the new model next."""
        self._require_training("aggregate")
        with self.run.undone_on_error():
            self._aggregate()
        self._aggregated = True
        self._exchanges.close_round()

    def end_round(self, evaluate: Evaluate | None = None) -> RoundReport:
        """Aggregate, score, and let the plugins act. If it raises, it can be called again."""
        self._require_round("end_round")
        run = self.run
        with run.undone_on_error():
            if not self._aggregated:
                self._aggregate()
            self._score(evaluate)
            self._plugins.call("on_round_end", run=run)
            report = run.report()
        if self._left_out and not (report.uploads or self.totals.uploads):
            run.progress.refusals.append(self._left_out)
        self.abandon_round()
        self._close_books(report, report.uploads)
        self._stop_if_in_vain(_ROUNDS_IN_VAIN)
        return report

    def abandon_round(self) -> None:
        """Drop the open round's uploads. The model stays; the round's number is not used again."""
        self._exchanges.close_round()
        self._cohort, self._aggregated, self._left_out = None, False, []

    def send_evaluation(self, *client_ids: ClientId) -> bytes:
        """A download that `Client.send_score` answers; one for all those named.

        Call it between rounds, or after `aggregate`.
        """
        if not self._aggregated:
            self._require_between_rounds("send_evaluation")
        return self._send_to(_cohort_of(client_ids), "evaluate")

    def receive_score(self, client_id: ClientId, reply: bytes) -> None:
        """Take a client's score. Scores count at the next `end_round` that has no `evaluate`."""
        self._exchanges.accept_score(_plain_id(client_id), reply)

    def forget(self, client_id: ClientId) -> None:
        """The host knows that this client lost its state. Saying so saves it a round."""
        self._exchanges.downloads.forget(str(client_id))

    def hand_over(self, successors: Mapping[ClientId, ClientId]) -> None:
        """For a host that moves ids between processes: each key's `Client` now has its value's id.

        Any other client is taken to hold nothing. It is wrong to do if `stateful_on_clients`.
        """
        self._require_between_rounds("hand_over")
        moves, progress = {str(a): str(b) for a, b in successors.items()}, self.run.progress
        self._exchanges.downloads.hand_over(moves)
        progress.limits = {moves[old]: n for old, n in progress.limits.items() if old in moves}

    @property
    def stateful_on_clients(self) -> list[str]:
        """The plugins that keep state of their own on each client."""
        return self._plugins.with_personal_state()

    def prune(self, ratio: float) -> bool:
        """Remove this share of each layer's channels now. False if no layer could shrink."""
        self._require_between_rounds("prune")
        with self.run.undone_on_error():
            return self.run.prune(ratio)

    def finish(self, evaluate: Evaluate | None = None) -> Any:
        """The final model. The guard may first compare two by `evaluate`, or else the last one."""
        self._require_between_rounds("finish")
        self._stop_if_in_vain(1)
        self._steer_by(evaluate)
        with self.run.undone_on_error():
            self._plugins.call("on_finish", run=self.run)
        self._finished = True
        self._close_books(self.run.report(), uploads=0)
        logger.info("%s", self.totals)
        return self.model

    def padded_state_dict(self) -> Tensors:
        """The shared weights in their original shapes, with zeros where channels were pruned."""
        whole = self._shared.whole
        return whole.state_dict(self.run.layout.pad(self._shared.view.state()))

    def save(self, path: PathLike) -> None:
        """Write a checkpoint. A crash meanwhile leaves the previous one whole."""
        self._require_between_rounds("save")
        parts = self.run, self._shared, self._plugins
        rest = self._exchanges.scores, self._attachment, self._finished
        checkpoint.save(Path(path), self._run_id, *parts, *rest)

    def restore(self, path: PathLike) -> None:
        """Go on from a checkpoint of a server built the same way. Clients get a full download."""
        self._restore(path, asked=True)

    def _restore(self, path: PathLike, asked: bool) -> None:
        parts = self.run, self._shared, self._plugins
        self._run_id, scores = checkpoint.restore(Path(path), *parts, self._attachment, asked)
        self._exchanges = Exchanges(*parts, self._run_id)
        self.abandon_round()
        self._exchanges.scores = scores

    def _aggregate(self) -> None:
        run = self.run
        run.receipts = self._exchanges.receipts
        if not run.receipts:
            return

        def updates() -> Iterator[Update]:
            counted.passes += 1
            return self._exchanges.updates()

        aggregation = Aggregation(run.layout, run.receipts, updates, run.weights, view(run.weights))
        counted = weakref.proxy(aggregation)  # a cycle would keep two models until a collection
        with run.timed():
            self._exchanges.downloads.drop_parcels()
            heap.trim(run.layout)
            self._plugins.call("on_aggregate", run=run, aggregation=aggregation)
            weights = aggregation.weights = _checked(aggregation)
            heap.trim(run.layout)
            publication = self._plugins.call("on_publish", run=run, aggregation=aggregation)
            run.publication = replace(publication or Publication(), grid={}, moves={}, factors={})
            self._shared.publish(weights, publication or Publication(), run.round)

    def _score(self, evaluate: Evaluate | None) -> None:
        run, scores = self.run, self._exchanges.scores
        self._steer_by(evaluate)
        run.metrics = steering = as_metrics(evaluate(self._shared.view.copy())) if evaluate else {}
        if score_of(run.metrics, self.config) is None:
            given = [scores[key] for key in sorted(scores)]
            if self.config.privacy != "local":  # a client's score has none of its noise
                steering = pooled(given, robust=True) | run.metrics
            run.metrics = pooled(given) | run.metrics
        score = score_of(steering, self.config)
        # An unchanged model would look like convergence.
        if score is not None and run.receipts and self.config.privacy != "central":
            run.scores.append([run.round, score])

    def _steer_by(self, evaluate: Evaluate | None) -> None:
        """A score has no privacy noise in it, and the data behind it may be clients'."""
        if evaluate and self.config.privacy != "central":
            self.run.evaluate = evaluate

    def _close_books(self, report: RoundReport, uploads: int) -> None:
        """A checkpoint that cannot be written must cost neither the report nor the model."""
        run = self.run
        run.progress.totals = vars(self.totals.plus(report, uploads))
        run.traffic, run.events = Traffic(), []
        if self.totals.uploads:
            run.progress.refusals = []
        try:
            if self.config.checkpoint and not run.progress.refusals:
                self.save(self.config.checkpoint)
        except UsageError as error:
            logger.warning("%s", error)
            run.say("not-saved", f"round {report.round} is in no checkpoint: {error}")

    def _stop_if_in_vain(self, rounds: int) -> None:
        refusals = self.run.progress.refusals
        if len(refusals) >= rounds:
            reasons = list(dict.fromkeys(reason for some in refusals for reason in some))
            raise FedAHPError(
                "No client's upload has been accepted, so the model is untrained. Mend what left "
                "them out:" + "".join(f"\n- {reason}" for reason in reasons[:3])
            )

    def _send_to(self, client_ids: list[ClientId], purpose: Purpose) -> bytes:
        if not client_ids:
            raise UsageError("There is no client to send to. Name at least one.")
        return self._exchanges.send(client_ids, purpose)

    def _member(self, client_id: ClientId, method: str) -> ClientId:
        if str(client_id) not in self._require_training(method):
            raise UsageError(
                f"Client {client_id!r} is not in this round's cohort, on which precision "
                "depends. Name it in begin_round."
            )
        return _plain_id(client_id)

    def _require_round(self, method: str) -> set[str]:
        if self._cohort is None:
            raise UsageError(f"{method} needs an open round. Call begin_round first.")
        return self._cohort

    def _require_training(self, method: str) -> set[str]:
        if self._aggregated:
            raise UsageError(f"{method} comes too late: the round is aggregated. Call end_round.")
        return self._require_round(method)

    def _require_between_rounds(self, method: str) -> None:
        if self._cohort is not None:
            raise UsageError(
                f"{method} cannot run while round {self.run.round} is open. Call end_round first."
            )


def _checked(aggregation: Aggregation) -> Tensors:
    """What a plugin put in, as the kind of tensor that it replaced."""
    weights, layout = dict(aggregation.weights), aggregation.layout
    require_keys(layout, weights)
    layout.check_shapes(weights)
    for name, slot in layout.items():
        if weights[name] is not aggregation.mean.get(name):
            weights[name] = weights[name].detach().to("cpu", aggregation.mean[name].dtype)
            if slot.is_weight and not weights[name].isfinite().all():
                raise PluginError(
                    f"The aggregation rule gave NaN or infinity in '{name}', so the round was "
                    "undone. Check the rule, and its learning rate."
                )
    return weights


def _plain_id(client_id: object) -> ClientId:
    if isinstance(client_id, Integral):
        return int(client_id)
    if not isinstance(client_id, str):
        raise UsageError(f"A client id cannot be a {type(client_id).__name__}. Use str or int.")
    return str(client_id)


def _cohort_of(client_ids: Iterable[ClientId]) -> list[ClientId]:
    if isinstance(client_ids, str | Integral):
        raise UsageError(f"Expected several client ids, but got {client_ids!r}. Put it in a list.")
    cohort = [_plain_id(client_id) for client_id in client_ids]
    if len(set(map(str, cohort))) < len(cohort):
        raise UsageError("A client is named twice, and would count twice. Name each once.")
    return cohort
