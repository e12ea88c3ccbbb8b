"""The run as server-side plugins see it: its model, scores and options, and what they may do."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedahp_plugins.errors import UsageError
from fedahp_plugins.plugins import Plugins, copy_containers
from fedahp_plugins.report import Event, RoundReport
from fedahp_plugins.shared_model import SharedModel
from fedahp_plugins.structure.channels import MIN_WIDTH, Channels, Kept
from fedahp_plugins.structure.flops import FlopCount
from fedahp_plugins.structure.layout import Layout, Tensors
from fedahp_plugins.values import ClientId, Receipt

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


class Run:
    def __init__(self, shared: SharedModel, config: Config, plugins: Plugins) -> None:
        self.config = config
        self._shared, self._plugins = shared, plugins
        self.progress = Progress()
        #: This round's clients, and the uploads accepted so far.
        self.cohort: list[ClientId] = []
        self.receipts: list[Receipt] = []
        #: Each client's (loss, gradient norm), if the host made the second exchange for them.
        self.previews: list[tuple[float | None, float]] = []
        self.metrics: dict[str, float] = {}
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
    def model(self) -> nn.Module:
        return self._shared.module

    @property
    def example_inputs(self) -> Any:
        return self._shared.inputs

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
        return self._shared.version.edition.weights

    @property
    def origins(self) -> Tensors:
        """With the codec: the trained weights as the run started from them."""
        return self._shared.version.edition.origins

    @property
    def layout(self) -> Layout:
        return self._shared.layout

    @property
    def tables(self) -> list[str]:
        """The embedding tables that the codec rounds."""
        return list(self._shared.tables)

    @property
    def flops(self) -> FlopCount:
        return self._shared.flops

    @property
    def channels(self) -> Channels:
        return self._shared.channels

    @property
    def kept(self) -> Kept:
        """The channels left in each group that can shrink, by their numbers in the whole model."""
        cut = self._shared.version.kept
        return {n: cut.get(n, list(range(g.width))) for n, g in self.channels.groups.items()}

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
        if isinstance(ratio, bool) or not isinstance(ratio, int | float) or not 0 <= ratio < 1:
            raise UsageError(
                f"The prune ratio cannot be {ratio!r}: it is the share of channels to remove. "
                "Give a number from 0 to just under 1, such as 0.3."
            )
        # The small excess keeps 10 * (1 - 0.9) from flooring to 0.
        widths = {name: math.floor(len(k) * (1 - ratio) + 1e-9) for name, k in self.kept.items()}
        return self.narrow(widths)

    def narrow(self, widths: Mapping[str, int]) -> bool:
        """Cut groups down to their most important channels. False if none could be cut."""
        wanted: Kept = {}
        for name, alive in self.kept.items():
            width = max(widths.get(name, len(alive)), MIN_WIDTH)
            if width < len(alive):
                best = np.argsort(-self._importance(name)[alive], kind="stable")[:width]
                wanted[name] = sorted(alive[index] for index in best)
        before = self._shared.version
        kept, refused = self.channels.workable(before.kept, wanted) if wanted else (before.kept, {})
        for name, reason in (self.channels.left_whole | refused).items():
            self.say("left-whole", f"{name} is left whole: {reason}", once=True, layer=name)
        if kept == before.kept:
            return False
        size = self._describe_size()
        self._change_shape(lambda: self._shared.reshape(kept))
        self.say("prune", f"pruned from {size} to {self._describe_size()}", kept=self.kept)
        self._plugins.call("on_prune", run=self, before=self._shared.dump(before))
        return True

    def regrow(self, before: Mapping[str, Any], reason: str) -> None:
        """Put back the channels that `before` had. The others keep what they have learned since."""
        old = self._shared.parse(before)
        self._change_shape(lambda: self._shared.reshape(old.kept, fill=old))
        self.say("restore", f"restored the pruned channels: {reason}", kept=self.kept)

    def roll_back(self, before: Mapping[str, Any], reason: str) -> None:
        """Go back to exactly the model that `before` holds."""
        old = replace(self._shared.parse(before), number=self.version + 1)
        self._change_shape(lambda: self._shared.adopt(old))
        self.say("restore", f"went back to the model before the prune: {reason}", kept=self.kept)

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
        )

    @contextmanager
    def timed(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        self.traffic.server_seconds += time.thread_time() - start

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        version, events = self._shared.version, list(self.events)
        progress = Progress(**copy_containers(vars(self.progress)))
        try:
            with self._plugins.undone_on_error():
                yield
        except BaseException:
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

    def _importance(self, name: str) -> NDArray[np.float64]:
        """Over the whole group, what a channel has learned counts too: much of a norm is chance."""
        rate = partial(self.channels.importance, self.channels.groups[name], self.layout)
        if self.config.importance == "filter":
            return rate(self.published, whole_group=False)
        offsets = self._shared.version.edition.offsets
        learned = {key: q.integers for key, q in offsets.items() if q.integers.dim() > 1}
        return np.hypot(rate(self.published, whole_group=True), rate(learned, whole_group=True))

    def _change_shape(self, change: Callable[[], None]) -> None:
        old = self.layout
        change()
        for name, tensors in self.companions.items():
            self.companions[name] = old.move(tensors, self.layout)

    def _parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def _describe_size(self) -> str:
        flops = "" if self.flops.total is None else f" and {self.flops.total:,} FLOPs"
        return f"{self._parameters():,} parameters{flops}"
