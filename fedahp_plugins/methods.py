"""The built-in plugins by name, and the methods: named sets of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedahp_plugins.config import Config

#: Plugin name to module and class. Names travel in every message, so they are short.
BUILT_IN = {
    "counter": "counter:CounterAggregation",
    "codec": "precision.plugin:Precision",
    "summed": "precision.summed:Summed",
    "prefix": "prefix:PrefixUpload",
    "paper-prefix": "prefix:PaperPrefixUpload",
    "trend-pruning": "trend_pruning:TrendPruning",
    "target-pruning": "target_pruning:TargetPruning",
    "paper-pruning": "paper_pruning:PaperPruning",
    "guard": "guard:Guard",
    "run-log": "run_log:RunLog",
    "fixed-pruning": "paper_pruning:FixedPruning",
    "stragglers": "adaprunefl.plugin:Stragglers",
    "memory": "adaprunefl.memory:Memory",
    "fedlp": "baselines.fedlp:FedLP",
    "fedlth": "baselines.fedlth:FedLTH",
    "stc": "baselines.stc:SparseTernaryCompression",
    "lotteryfl": "baselines.lotteryfl:LotteryFL",
}


@dataclass(frozen=True)
class Method:
    plugins: tuple[str, ...]
    #: Where its defaults differ from those in `Config`, which are the paper's.
    defaults: dict[str, Any] = field(default_factory=dict)
    own_coding: bool = False


METHODS = {
    "fedahp": Method(
        ("prefix", "trend-pruning"),
        {"codec": True, "guard": True, "rho_max": 0.0, "rho_total": 0.85, "importance": "group"},
    ),
    "fedahp-paper": Method(("paper-prefix", "paper-pruning")),
    "fedahp-s": Method(("paper-pruning",)),
    "fedahp-u": Method(("paper-prefix",)),
    "fedahp-fixed": Method(("paper-prefix", "fixed-pruning"), {"rho_min": 0.25, "rho_max": 0.25}),
    "adaprunefl": Method((), {"stragglers": True, "min_steps": 1.0}),
    "fedavg": Method(()),
    "fedlp": Method(("fedlp",)),
    "fedlth": Method(("fedlth",), own_coding=True),
    "stc": Method(("stc",), own_coding=True),
    "lotteryfl": Method(("lotteryfl",), own_coding=True),
}


#: These treat each client in its own way, or read what one alone has sent.
_OFF_UNDER_PRIVACY = ("codec", "prefix", "stragglers", "memory")


def plugin_names(config: Config) -> list[str]:
    """The plugins of a run, in order. The guard judges the last prune before the next is made."""
    switches = {
        "counter": True,
        "codec": config.codec,
        "stragglers": config.stragglers,
        "memory": True,
        "guard": config.guard,
        "run-log": config.log,
    }
    names = [name for name, on in switches.items() if on]
    own = list(METHODS[config.method].plugins)
    if config.has_target:  # the order takes the place of a trigger
        own = [name for name in own if not name.endswith("-pruning")] + ["target-pruning"]
    chosen = [*names, *own]
    if config.is_summed:
        off = _OFF_UNDER_PRIVACY + ("guard",) * (config.privacy == "central")
        chosen = ["summed", *(name for name in chosen if name not in off)]
    return list(dict.fromkeys([*chosen, *config.plugins]))
