"""Which of Flower's privacy mechanisms an app has, and the arrangements that we refuse."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from flwr.app import Message
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy as current

import fedahp_plugins as ahp
from fedahp_flower.callers import calling_objects
from fedahp_flower.rule import kind_of, nested


def _wrappers(prefix: str) -> tuple[type, ...]:
    """By the start of their names, so that a variant in either API is not missed."""
    names = [(module, name) for module in (current, legacy) for name in module.__all__]
    return tuple(getattr(module, name) for module, name in names if name.startswith(prefix))


_CENTRAL, _DEPRECATED = _wrappers("DifferentialPrivacy"), _wrappers("DPFedAvg")
_CLIENT_SIDE = _wrappers("DifferentialPrivacyClientSide")


@dataclass(frozen=True)
class Arrangement:
    #: Whether uploads are masked, and whether the strategy adds noise to their aggregate.
    secure: bool
    central: bool
    #: Flower's wrapper that adds it. None if there is none, or the app has its own.
    wrapper: Any
    #: Whether the strategy is that wrapper around a plain mean, which vectors of any length suit.
    takes_vectors: bool

    def applied_to(self, config: ahp.Config) -> ahp.Config:
        if self.central:  # the strategy runs before our server, and so is no rule of it
            needs = "auto" if self.takes_vectors else "updates"
            return config.replace(privacy="central", aggregation=needs)
        return config.replace(privacy="secure", aggregation="mean") if self.secure else config

    @property
    def client_bound(self) -> float | None:
        """This round's clipping norm, if the server relies on the nodes to keep to it."""
        on_nodes = isinstance(self.wrapper, _CLIENT_SIDE)
        return float(self.wrapper.clipping_norm) if on_nodes else None

    @property
    def noise(self) -> float:
        """The standard deviation of what the wrapper has just added."""
        if (wrapper := self.wrapper) is None:
            return 0.0
        return float(wrapper.noise_multiplier * wrapper.clipping_norm / wrapper.num_sampled_clients)


def arrangement_of(strategy: Any, config: ahp.Config) -> Arrangement:
    strategies = nested(strategy)
    wrappers = [inner for inner in strategies if isinstance(inner, _CENTRAL)]
    wrapper = wrappers[0] if wrappers else None
    secure = config.privacy == "secure" or in_secure_workflow()
    for old in (inner for inner in strategies if isinstance(inner, _DEPRECATED)):
        reason = "it is a deprecated form of differential privacy, which needs a client of its own"
        refuse(type(old).__name__, reason, "Use a DifferentialPrivacy wrapper")
    if len(wrappers) > 1:
        reason = "each kind of differential privacy has its own bound, and an upload keeps to one"
        refuse("A privacy wrapper inside another", reason, "Keep one")
    if secure and not isinstance(strategy, legacy.Strategy):
        reason = "Flower has secure aggregation in its older API only"
        refuse('fedahp-privacy = "secure"', reason, "Use SecAggPlusWorkflow")
    if secure and wrapper and not isinstance(wrapper, _CLIENT_SIDE):
        reason = "under secure aggregation it would clip the mean, and no one node's update"
        refuse(type(wrapper).__name__, reason, "Use client-side clipping")
    if config.checkpoint and getattr(wrapper, "accountant", None) is not None:
        reason = "a resumed run would forget the privacy that the accountant has seen spent"
        refuse("A privacy accountant with fedahp-checkpoint", reason, "Remove the checkpoint")
    if config.privacy == "central" and not wrapper and kind_of(strategy) != "other":
        reason = f"{type(strategy).__name__} adds no noise"
        refuse('fedahp-privacy = "central"', reason, 'If the nodes add it, say "local"')
    is_stock = wrapper is strategy and any(
        _aggregation(type(strategy)) is _aggregation(kind) for kind in _CENTRAL
    )
    central = bool(wrappers) or config.privacy == "central"
    return Arrangement(secure, central, wrapper, is_stock and kind_of(strategy.strategy) == "mean")


def in_secure_workflow() -> bool:
    """Whether we are called by one, or by a `DefaultWorkflow` that has one."""
    callers = calling_objects()
    callers += [caller.fit_workflow for caller in callers if isinstance(caller, DefaultWorkflow)]
    return any(isinstance(caller, SecAggPlusWorkflow) for caller in callers)


def refuse_unannounced(what: str) -> NoReturn:
    reason = "a run must be laid out for secure aggregation from its start"
    refuse(what, reason, 'Set fedahp-privacy = "secure"')


def refuse_unseen_clipping(messages: Iterable[Message], config: ahp.Config) -> None:
    """Flower's clipping mods take their bound from this key. The user says who adds noise."""
    records = (record for m in messages for record in m.content.config_records.values())
    said_who = "privacy" in config.model_fields_set and config.privacy != "secure"
    if not said_who and any("clipping_norm" in record for record in records):
        reason = "it may be for differential privacy, and we see none of Flower's wrappers"
        remedy = 'Say who adds noise, with fedahp-privacy = "central", "local" or "none"'
        refuse("A config with clipping_norm", reason, remedy)


def refuse_a_wrapper_around_us() -> None:
    for caller in calling_objects():
        if isinstance(caller, (*_CENTRAL, *_DEPRECATED)):
            reason = "around FedAHPStrategy, differential privacy would leave our model unnoised"
            refuse(type(caller).__name__, reason, "Put it inside: FedAHPStrategy(wrapper)")


def refuse(what: str, reason: str, remedy: str) -> NoReturn:
    raise ahp.ConfigError(
        f'{what} cannot work with FedAHP: {reason}. {remedy}, or set fedahp-method = "off".'
    )


def _aggregation(kind: type) -> object:
    return getattr(kind, "aggregate_train", None) or getattr(kind, "aggregate_fit", None)
