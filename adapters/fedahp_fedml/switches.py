"""Which of FedML's own mechanisms a job has turned on."""

from __future__ import annotations

from typing import Any


def solution_of(args: Any) -> str | None:
    """The kind of differential privacy, such as "ldp" or "cdp"."""
    is_on = getattr(args, "enable_dp", False)
    return str(getattr(args, "dp_solution_type", "")).strip() if is_on else None
