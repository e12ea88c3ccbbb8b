"""Which way is better for a metric, as far as its name makes that certain."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

Goal = Literal["max", "min"]
#: In the order in which we choose among a run's metrics.
_GOALS: dict[str, Goal] = {
    **dict.fromkeys(("accuracy", "acc"), "max"),
    **dict.fromkeys(("auc", "auroc", "f1", "dice", "iou", "miou", "r2", "bleu"), "max"),
    **dict.fromkeys(("loss", "perplexity", "ppl", "mse", "rmse", "mae", "wer", "cer"), "min"),
}
#: Words that say where a metric was measured, or how it was averaged. Any other may turn it round.
_NEUTRAL = {
    *("", "val", "valid", "validation", "eval", "evaluate", "evaluation", "test", "dev"),
    *("centralized", "central", "federated", "global", "server", "score", "roc", "top1"),
    *("mean", "avg", "average", "macro", "micro", "weighted", "balanced"),
}


def goal_of(name: str) -> Goal | None:
    kind = _kind(name)
    return _GOALS[kind] if kind else None


def best_known(names: Iterable[str]) -> str | None:
    """The held-out metric to steer by. A test set is used only if there is no other."""
    known = {name: kind for name in names if (kind := _kind(name))}

    def rank(name: str) -> tuple[bool, int, int, str]:
        return "test" in _words(name), list(_GOALS).index(known[name]), len(name), name

    return min(known, key=rank, default=None)


def _kind(name: str) -> str | None:
    words = [word for word in _words(name) if word not in _NEUTRAL]
    if words[-1:] == ["loss"] and not {"train", "training", "neg", "negative"} & {*words}:
        return "loss"  # a "dice_loss" is a loss
    return words[0] if len(words) == 1 and words[0] in _GOALS else None


def _words(name: str) -> list[str]:
    return re.split(r"[^a-z0-9]+", name.lower())
