"""Choose the wrapper for an app's strategy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, overload

from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Strategy
from torch import nn

import fedahp_plugins as ahp
from fedahp_flower import settings
from fedahp_flower.legacy_api import LegacyWrapper
from fedahp_flower.message_api import MessageWrapper
from fedahp_flower.passthrough import LegacyPassthrough, MessagePassthrough
from fedahp_flower.session import Job


@overload
def FedAHPStrategy(
    strategy: Strategy,
    model: nn.Module,
    example_inputs: Any,
    run_config: Mapping[str, Any],
    plugins: Iterable[object] = (),
) -> MessagePassthrough: ...
@overload
def FedAHPStrategy(
    strategy: LegacyStrategy,
    model: nn.Module,
    example_inputs: Any,
    run_config: Mapping[str, Any],
    plugins: Iterable[object] = (),
) -> LegacyPassthrough: ...
def FedAHPStrategy(
    strategy: Strategy | LegacyStrategy,
    model: nn.Module,
    example_inputs: Any,
    run_config: Mapping[str, Any],
    plugins: Iterable[object] = (),
) -> MessagePassthrough | LegacyPassthrough:
    """A strategy of the same API as `strategy`, which compresses and prunes as `run_config` says.

    `model` gives the architecture; training starts from the app's initial arrays.
    `example_inputs` is a tuple of arguments for its `forward`.
    """
    if not isinstance(strategy, Strategy | LegacyStrategy):
        raise ahp.UsageError(f"{strategy!r} is no Flower strategy. Pass one, such as FedAvg().")
    if not isinstance(model, nn.Module):
        raise ahp.ModelError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
    chosen = settings.read(run_config)
    if chosen is None:
        off = MessagePassthrough if isinstance(strategy, Strategy) else LegacyPassthrough
        return off(strategy, model)
    job = Job(strategy, model, example_inputs, chosen, list(plugins))
    if isinstance(strategy, Strategy):
        return MessageWrapper(job)
    return LegacyWrapper(job, chosen.config.num_rounds or run_config.get("num-server-rounds"))
