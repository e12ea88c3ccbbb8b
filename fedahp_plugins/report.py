"""What a round did, for people and for the run log."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fedahp_plugins.metrics import best_known


@dataclass(frozen=True)
class Event:
    """Something that happened. A "prune" has the channels that it kept in `details["kept"]`."""

    kind: str
    message: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RoundReport:
    """Bytes and events count from the previous report; sizes are those after any prune."""

    round: int
    bytes_up: int
    bytes_down: int
    #: What the same exchanges would have cost with the whole model in float32.
    bytes_float32: int
    uploads: int
    #: The clients' mean training loss.
    loss: float | None
    #: From `evaluate`, before any prune; without it, from the clients' scores, a round late.
    metrics: dict[str, float]
    parameters: int
    #: Multiply-accumulates for one example; None without example inputs that the model takes.
    flops: int | None
    #: How long the slowest client took, from download to upload.
    seconds: float
    #: The server's processor time on messages and aggregation.
    server_seconds: float
    #: The longest training time that a client reported.
    train_seconds: float
    events: tuple[Event, ...]
    #: With the codec: the coding noise allowed, as a multiple of the mean update's energy.
    noise: float | None = None
    #: Its estimated cost: the share of a round's training that goes into repairing it.
    noise_cost: float | None = None

    @property
    def accuracy(self) -> float | None:
        """The metric whose name says that it is an accuracy, if there is one."""
        name = best_known(name for name in self.metrics if "acc" in name.lower())
        return self.metrics[name] if name else None

    @property
    def saving(self) -> float:
        """How many times fewer bytes moved than FedAvg would have moved."""
        return self.bytes_float32 / max(self.bytes_up + self.bytes_down, 1)

    def __str__(self) -> str:
        parts = [
            *(f"{name} {value:.4g}" for name, value in self.metrics.items()),
            f"{self.bytes_up:,} B up, {self.bytes_down:,} B down ({self.saving:.1f}x fewer)",
            *([] if self.noise is None else [f"noise {self.noise:.2g}"]),
            *([] if self.noise_cost is None else [f"at a cost of {self.noise_cost:.2f}"]),
            f"{self.parameters:,} parameters",
            *([] if self.flops is None else [f"{self.flops:,} FLOPs"]),
        ]
        return f"round {self.round}: {', '.join(parts)}"


@dataclass(frozen=True)
class Totals:
    """The whole run so far, also from before a resume."""

    rounds: int = 0
    uploads: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    bytes_float32: int = 0
    parameters: int = 0

    def plus(self, report: RoundReport, uploads: int) -> Totals:
        return Totals(
            report.round,
            self.uploads + uploads,
            self.bytes_up + report.bytes_up,
            self.bytes_down + report.bytes_down,
            self.bytes_float32 + report.bytes_float32,
            report.parameters,
        )

    @property
    def saving(self) -> float:
        """As `RoundReport.saving`."""
        return self.bytes_float32 / max(self.bytes_up + self.bytes_down, 1)

    def __str__(self) -> str:
        return (
            f"{self.rounds} rounds, {self.uploads:,} uploads: {self.bytes_up:,} B up, "
            f"{self.bytes_down:,} B down ({self.saving:.1f}x fewer than float32), "
            f"{self.parameters:,} parameters"
        )
