"""What a round did, for people and for the run log."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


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
    #: Multiply-accumulates for one example; None if the model cannot be traced.
    flops: int | None
    #: How long the slowest client took, from download to upload.
    seconds: float
    #: The server's processor time on messages and aggregation.
    server_seconds: float
    #: The longest training time that a client reported.
    train_seconds: float
    events: tuple[Event, ...]

    @property
    def accuracy(self) -> float | None:
        return self.metrics.get("accuracy")

    @property
    def saving(self) -> float:
        """How many times fewer bytes moved than FedAvg would have moved."""
        return self.bytes_float32 / max(self.bytes_up + self.bytes_down, 1)

    def __str__(self) -> str:
        parts = [
            *(f"{name} {value:.4g}" for name, value in self.metrics.items()),
            f"{self.bytes_up:,} B up, {self.bytes_down:,} B down ({self.saving:.1f}x fewer)",
            f"{self.parameters:,} parameters",
            *([] if self.flops is None else [f"{self.flops:,} FLOPs"]),
        ]
        return f"round {self.round}: {', '.join(parts)}"
