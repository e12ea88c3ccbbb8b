"""The run as server-side plugins see it: its model, scores and options, and what they may do."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from fedahp_plugins.codec.layout import Layout, Tensors
from fedahp_plugins.codec.lazy import Remade, peek
from fedahp_plugins.codec.model import QuantisedModel
from fedahp_plugins.plugins import Plugins, copy_containers
from fedahp_plugins.report import Event, RoundReport
from fedahp_plugins.scoring import as_metrics, score_of
from fedahp_plugins.server.shared_model import SharedModel
from fedahp_plugins.structure.channels import Channels, Kept
from fedahp_plugins.structure.choice import Importance, choose_channels, rank_channels, widths_after
from fedahp_plugins.structure.flops import FlopCount
from fedahp_plugins.values import ClientId, Publication, Receipt

if TYPE_CHECKING:
    from fedahp_plugins.config import Config

logger = logging.getLogger("fedahp")


@dataclass
class Traffic:
    up: int = 0
    down: int = 0
    float32: int = 0
    server_seconds: float = 0.0


@dataclass
class Progress:
    """What a checkpoint holds of a run, beside its model."""

    round: int = 0
    scores: list[list[float]] = field(default_factory=list)
    caution: float = 1.0
    hold_pruning: str | None = None
    companions: dict[str, Tensors] = field(default_factory=dict)
    said_once: list[str] = field(default_factory=list)
    totals: dict[str, int] = field(default_factory=dict)
    #: Until the first upload is accepted: the reasons of each round that left clients out.
    refusals: list[list[str]] = field(default_factory=list)
    #: The most parameters that each client can hold, if it has said so. Replace it; never edit it.
    limits: dict[str, int] = field(default_factory=dict)


class Run:
    """What a server-side hook gets as `run`. The `Server` makes it."""

    def __init__(self, shared: SharedModel, config: Config, plugins: Plugins) -> None:
        self.config = config
        self._shared, self._plugins = shared, plugins
        self.progress = Progress()
        #: This round's clients, and the uploads accepted so far.
        self.cohort: list[ClientId] = []
        self.receipts: list[Receipt] = []
        #: Each client's (loss, gradient norm), if the host made the second exchange for them.
        self.previews: list[tuple[float | None, float | None]] = []
        self.metrics: dict[str, float] = {}
        #: The user's last `evaluate`.
        self.evaluate: Callable[[Any], Any] | None = None
        self.publication = Publication()
        self.traffic = Traffic()
        self.events: list[Event] = []

    @property
    def round(self) -> int:
        """The round in progress, from 1; between rounds, the last one."""
        return self.progress.round

    @property
    def scores(self) -> list[list[float]]:
        """Each held-out score so far, as [round, score], negated if lower is better."""
        return self.progress.scores

    @property
    def scored_now(self) -> bool:
        return bool(self.scores) and self.scores[-1][0] == self.round

    @property
    def companions(self) -> dict[str, Tensors]:
        """Named sets of tensors shaped like the weights, such as an optimizer's moments.

        They follow prunes and checkpoints. Restored channels come back as zeros.
        """
        return self.progress.companions

    @property
    def model(self) -> Any:
        """The module, or copies of the arrays that the server was given in its place."""
        return self._shared.view.model

    @property
    def example_inputs(self) -> Any:
        return self._shared.view.inputs

    @property
    def version(self) -> int:
        return self._shared.version.number

    @property
    def weights(self) -> Tensors:
        """The exact weights. Never edit them in place."""
        return self._shared.version.weights

    @property
    def published(self) -> Tensors:
        """The weights as clients get them: with the codec, rounded."""
        return self.quantised.weights

    @property
    def quantised(self) -> QuantisedModel:
        """The published weights in their parts."""
        return self._shared.version.quantised

    @property
    def unlabelled(self) -> bool:
        """Whether the server has plain arrays, of which any may be a running statistic."""
        return bool(self._shared.view.form)

    @property
    def tables(self) -> list[str]:
        """The names of the model's embedding tables."""
        return self._shared.view.tables

    @property
    def learned(self) -> Tensors:
        """With the codec: each quantised tensor's change since the start."""
        model = self.quantised
        return Remade(model.grid | model.walk, lambda n: peek(model.weights, n) - model.base[n])

    @property
    def layout(self) -> Layout:
        return self._shared.layout

    @property
    def flops(self) -> FlopCount:
        return self._shared.view.flops

    @property
    def channels(self) -> Channels:
        return self._shared.view.channels

    @property
    def kept(self) -> Kept:
        """The channels left in each group that can shrink, by their numbers in the whole model."""
        cut = self._shared.version.kept
        return {n: cut.get(n, list(range(g.width))) for n, g in self.channels.groups.items()}

    def plugins_with(self, hook: str) -> list[Any]:
        return self._plugins.having(hook)

    def say(self, kind: str, message: str, once: bool = False, **details: Any) -> None:
        """Put an event in the next report, and in the Python log."""
        if once:
            if message in self.progress.said_once:
                return
            self.progress.said_once.append(message)
        self.events.append(Event(kind, message, details))
        logger.info("round %d: %s", self.round, message)

    def prune(self, ratio: float) -> bool:
        """Keep the best floor(m * (1 - ratio)) of each group's m channels (FedAHP eq. 16)."""
        return self.narrow(widths_after(self.kept, ratio))

    def narrow(self, widths: Mapping[str, int]) -> bool:
        """Cut groups down to their most important channels. False if none could be cut."""
        before, size = self._shared.version, self._describe_size()
        kept, refused = self._choose(widths)
        for name, reason in (self.channels.left_whole | refused).items():
            self.say("left-whole", f"{name} is left whole: {reason}", once=True, layer=name)
        if kept == before.kept:
            return False
        self._change_shape(lambda: self._shared.reshape(kept))
        self.say("prune", f"pruned from {size} to {self._describe_size()}", kept=self.kept)
        self._plugins.call("on_prune", run=self, before=self._shared.dump(before))
        return True

    def importance(self) -> dict[str, Importance]:
        """For each group, how much each of the channels in `kept` matters."""
        return rank_channels(
            self.channels, self.kept, self.config, self.layout, self.published, self.learned
        )

    def narrowed(self, widths: Mapping[str, int]) -> nn.Module:
        """A copy of the model as `narrow` would make it."""
        return self.channels.resized(self.model, self.layout, self._choose(widths)[0])

    def regrow(self, before: Mapping[str, Any], reason: str, unheard: bool = False) -> None:
        """Put back the channels that `before` had. The others keep what they have learned since.

        If `unheard`, the weights that read them start from zero, so the outputs stay as they are.
        """
        old = self._shared.parse(before)
        self._change_shape(lambda: self._shared.regrow(old, unheard))
        self.say("restore", f"restored the pruned channels: {reason}", kept=self.kept)

    def roll_back(self, before: Mapping[str, Any], reason: str) -> None:
        """Go back to exactly the model that `before` holds."""
        old = self._shared.version.back_to(self._shared.parse(before))
        self._change_shape(lambda: self._shared.adopt(old))
        self.say("restore", f"went back to the model before the prune: {reason}", kept=self.kept)

    def score(
        self,
        before: Mapping[str, Any] | None = None,
        regrown: bool = False,
        unheard: bool = False,
        widths: Mapping[str, int] | None = None,
        within: Callable[[Any], AbstractContextManager[Any]] = nullcontext,
    ) -> float | None:
        """Score a model now, as in `scores`; None if the server has no `evaluate`.

        It is the current model, or what `roll_back(before)`, `regrow(before)` or `narrow(widths)`
        would make of it. `evaluate` runs in the context `within(model)`.
        """
        if self.evaluate is None:
            return None
        current = self._shared.version
        try:
            if before is not None:
                old = self._shared.parse(before)
                self._shared.regrow(old, unheard) if regrown else self._shared.adopt(old)
            if widths is not None:
                self._shared.reshape(self._choose(widths)[0])
            with within(model := self._shared.view.copy()):
                return score_of(as_metrics(self.evaluate(model)), self.config)
        finally:
            if self._shared.version is not current:
                self._shared.adopt(current)

    def report(self) -> RoundReport:
        """The round so far."""
        losses = [(r.loss, r.num_examples) for r in self.receipts if r.loss is not None]
        return RoundReport(
            round=self.round,
            bytes_up=self.traffic.up,
            bytes_down=self.traffic.down,
            bytes_float32=self.traffic.float32,
            uploads=len(self.receipts),
            loss=sum(x * n for x, n in losses) / sum(n for _, n in losses) if losses else None,
            metrics=dict(self.metrics),
            parameters=self._parameters(),
            flops=self.flops.total,
            seconds=max((r.total_seconds for r in self.receipts), default=0.0),
            server_seconds=self.traffic.server_seconds,
            train_seconds=max((r.train_seconds for r in self.receipts), default=0.0),
            events=tuple(self.events),
            noise=self.publication.noise,
            noise_cost=self.publication.noise_cost,
        )

    @contextmanager
    def timed(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        self.traffic.server_seconds += time.thread_time() - start

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        version, events = self._shared.version, list(self.events)
        progress = Progress(**copy_containers(vars(self.progress) | {"scores": (), "limits": ()}))
        progress.limits = self.progress.limits
        progress.scores, scored = self.scores, len(self.scores)  # it only grows, and grows long
        try:
            with self._plugins.undone_on_error():
                yield
        except BaseException:
            del progress.scores[scored:]
            self.progress, self.events = progress, events
            if self._shared.version is not version:
                self._shared.adopt(version)
            raise

    def dump(self) -> dict[str, Any]:
        return {
            "progress": vars(self.progress),
            "traffic": vars(self.traffic),
            "events": [asdict(event) for event in self.events],
        }

    def load(self, data: Mapping[str, Any]) -> None:
        self.progress, self.traffic = Progress(**data["progress"]), Traffic(**data["traffic"])
        self.events = [Event(**event) for event in data["events"]]

    def _choose(self, widths: Mapping[str, int]) -> tuple[Kept, dict[str, str]]:
        cut = self._shared.version.kept
        return choose_channels(self.channels, cut, widths, self.importance())

    def _change_shape(self, change: Callable[[], None]) -> None:
        old = self.layout
        change()
        for name, tensors in self.companions.items():
            self.companions[name] = old.move(tensors, self.layout)

    def _parameters(self) -> int:
        return self._shared.view.parameters

    def _describe_size(self) -> str:
        flops = "" if self.flops.total is None else f" and {self.flops.total:,} FLOPs"
        return f"{self._parameters():,} parameters{flops}"
