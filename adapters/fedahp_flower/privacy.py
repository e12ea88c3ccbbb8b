"""The server's refusals of Flower's privacy mechanisms, where we would weaken their guarantee."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import NoReturn

from flwr.server import strategy as legacy
from flwr.serverapp import strategy as current

import fedahp_plugins as ahp

#: By the start of their names, so that a variant in either API is not missed.
_CENTRAL = tuple(
    getattr(module, name)
    for module in (current, legacy)
    for name in module.__all__
    if name.startswith(("DifferentialPrivacy", "DPFedAvg"))
)
DIFFERENTIAL = (
    "central differential privacy bounds what each node adds to the model, and our coding and "
    "pruning would carry more than that around its noise"
)
SECURE = "secure aggregation hides each update, and our server must decode each one"


def refuse(what: str, reason: str) -> NoReturn:
    raise ahp.ConfigError(
        f'{what} cannot work with FedAHP: {reason}. Remove it, or set fedahp-method = "off".'
    )


def refuse_central_privacy(strategies: Iterable[object]) -> None:
    for strategy in strategies:
        if issubclass(type(strategy), _CENTRAL):
            refuse(type(strategy).__name__, DIFFERENTIAL)


def holders_of(strategy: object) -> list[object]:
    """Whatever has `strategy` as an attribute. The older API gives no other sign of a wrapper."""
    holders = gc.get_referrers(strategy)
    return holders + gc.get_referrers(*(holder for holder in holders if type(holder) is dict))
