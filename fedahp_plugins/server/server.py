"""The server: a round reads from `begin_round` down to `end_round`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import nn

from fedahp_plugins.codec import heap
from fedahp_plugins.codec.layout import Tensors
from fedahp_plugins.codec.lazy import view
from fedahp_plugins.config import Config
from fedahp_plugins.errors import ConfigError, UsageError
from fedahp_plugins.files import PathLike
from fedahp_plugins.methods import plugin_names
from fedahp_plugins.plugins import Plugins
from fedahp_plugins.protocol.messages import RUN_BYTES
from fedahp_plugins.report import RoundReport
from fedahp_plugins.scoring import as_metrics, pooled, score_of
from fedahp_plugins.server import checkpoint
from fedahp_plugins.server.exchanges import Exchanges
from fedahp_plugins.server.run import Run, Traffic
from fedahp_plugins.server.shared_model import SharedModel
from fedahp_plugins.values import Aggregation, ClientId, Purpose

Evaluate = Callable[[nn.Module], Any]


class Server:
    """Trains a copy of `model` with clients, exchanging only bytes.

    `example_inputs` is a tuple of arguments for `forward`, or a dict of them. With `paddable`,
    only layers whose zero-padded form computes and trains the same are pruned: for hosts whose
    users load weights into their original model class. A host's `attachment` is saved and
    restored with each checkpoint.
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any,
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
        self._shared = SharedModel(model, example_inputs, self.config, paddable)
        #: What server-side plugins see. Adapters read it too.
        self.run = Run(self._shared, self.config, self._plugins)
        self._run_id = os.urandom(RUN_BYTES)
        self._exchanges = Exchanges(self.run, self._shared, self._plugins, self._run_id)
        self._cohort: set[str] | None = None
        self._attachment = attachment
        if self.config.checkpoint and Path(self.config.checkpoint).exists():
            self.restore(self.config.checkpoint)
            self.run.say("resume", f"resumed after round {self.run.round} from the checkpoint")
        elif self.config.checkpoint:
            self.save(self.config.checkpoint)  # a bad path should fail now, not after a round
        self._plugins.call("on_start", run=self.run)

    @property
    def model(self) -> nn.Module:
        """The current model, as clients get it. Changes made to it are lost."""
        return self._shared.module

    def begin_round(self, client_ids: Iterable[ClientId]) -> None:
        self._require_between_rounds("begin_round")
        cohort = _cohort_of(client_ids)
        self.run.progress.round += 1
        self.run.cohort, self.run.receipts, self.run.previews = cohort, [], []
        self._cohort = set(map(str, cohort))

    def send(self, client_id: ClientId) -> bytes:
        """One client's download. Asking again gives one that needs nothing from earlier ones."""
        return self._exchanges.send([self._member(client_id, "send")], "train")

    def send_cohort(self) -> bytes:
        """One download for the whole cohort, for a host that can only broadcast."""
        self._require_round("send_cohort")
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
        self._exchanges.accept_upload(_plain_id(client_id), upload, seconds)

    def end_round(self, evaluate: Evaluate | None = None) -> RoundReport:
        """Aggregate, score, and let the plugins act. If it raises, it can be called again."""
        self._require_round("end_round")
        run = self.run
        with run.undone_on_error():
            run.receipts = self._exchanges.receipts
            if run.receipts:
                with run.timed():
                    self._aggregate()
            self._score(evaluate)
            self._plugins.call("on_round_end", run=run)
            report = run.report()
        self.abandon_round()
        run.traffic, run.events = Traffic(), []
        if self.config.checkpoint:
            self.save(self.config.checkpoint)
        return report

    def abandon_round(self) -> None:
        """Drop the open round's uploads. The model stays; the round's number is not used again."""
        self._exchanges.close_round()
        self._cohort = None

    def send_evaluation(self, *client_ids: ClientId) -> bytes:
        """Between rounds: a download that `Client.send_score` answers; one for all those named."""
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
        self._exchanges.downloads.hand_over({str(a): str(b) for a, b in successors.items()})

    @property
    def stateful_on_clients(self) -> list[str]:
        """The plugins that keep state of their own on each client."""
        return self._plugins.with_personal_state()

    def prune(self, ratio: float) -> bool:
        """Remove this share of each layer's channels now. False if no layer could shrink."""
        self._require_between_rounds("prune")
        with self.run.undone_on_error():
            return self.run.prune(ratio)

    def finish(self) -> nn.Module:
        """The final model. The guard first undoes a prune that has not recovered."""
        self._require_between_rounds("finish")
        with self.run.undone_on_error():
            self._plugins.call("on_finish", run=self.run)
        self.run.traffic, self.run.events = Traffic(), []
        return self.model

    def padded_state_dict(self) -> Tensors:
        """The shared weights in their original shapes, with zeros where channels were pruned."""
        whole = self._shared.whole
        return whole.state_dict(self.run.layout.pad(self.model.state_dict()))

    def save(self, path: PathLike) -> None:
        """Write a checkpoint. A crash meanwhile leaves the previous one whole."""
        self._require_between_rounds("save")
        parts = self.run, self._shared, self._plugins
        checkpoint.save(Path(path), self._run_id, *parts, self._exchanges.scores, self._attachment)

    def restore(self, path: PathLike) -> None:
        """Go on from a checkpoint of a server built the same way. Clients get a full download."""
        parts = self.run, self._shared, self._plugins
        self._run_id, scores = checkpoint.restore(Path(path), *parts, self._attachment)
        self._exchanges = Exchanges(*parts, self._run_id)
        self._exchanges.scores, self._cohort = scores, None

    def _aggregate(self) -> None:
        previous = self.run.weights
        aggregation = Aggregation(
            self.run.receipts, self._exchanges.updates, previous, view(previous)
        )
        heap.trim(self.run.layout)
        self._plugins.call("on_aggregate", run=self.run, aggregation=aggregation)
        heap.trim(self.run.layout)
        weights = self.run.layout.gather(aggregation.weights)
        self._shared.publish(weights, aggregation.grid_steps, aggregation.leads)

    def _score(self, evaluate: Evaluate | None) -> None:
        run, scores = self.run, self._exchanges.scores
        run.evaluate = evaluate or run.evaluate
        run.metrics = as_metrics(evaluate(self._shared.copy())) if evaluate else {}
        if score_of(run.metrics, self.config) is None:
            run.metrics = pooled([scores[key] for key in sorted(scores)]) | run.metrics
        score = score_of(run.metrics, self.config)
        if score is not None and run.receipts:  # an unchanged model would look like convergence
            run.scores.append([run.round, score])

    def _send_to(self, client_ids: list[ClientId], purpose: Purpose) -> bytes:
        if not client_ids:
            raise UsageError("There is no client to send to. Name at least one.")
        return self._exchanges.send(client_ids, purpose)

    def _member(self, client_id: ClientId, method: str) -> ClientId:
        if str(client_id) not in self._require_round(method):
            raise UsageError(
                f"Client {client_id!r} is not in this round's cohort, on which precision "
                "depends. Name it in begin_round."
            )
        return _plain_id(client_id)

    def _require_round(self, method: str) -> set[str]:
        if self._cohort is None:
            raise UsageError(f"{method} needs an open round. Call begin_round first.")
        return self._cohort

    def _require_between_rounds(self, method: str) -> None:
        if self._cohort is not None:
            raise UsageError(
                f"{method} cannot run while round {self.run.round} is open. Call end_round first."
            )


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
