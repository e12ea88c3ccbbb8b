"""Choose the wrapper for an app's strategy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from logging import WARNING
from typing import Any, overload

from flwr.common import log
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Strategy
from torch import nn

import fedahp_plugins as ahp
from fedahp_flower import privacy
from fedahp_flower.legacy_api import LegacyWrapper
from fedahp_flower.message_api import MessageWrapper
from fedahp_flower.session import Job
from fedahp_plugins.hosting.settings import Settings, read_settings

_GREETING_SECONDS = 300


@overload
def FedAHPStrategy(
    strategy: Strategy,
    model: nn.Module | None = None,
    example_inputs: Any = None,
    run_config: Mapping[str, Any] | None = None,
    plugins: Iterable[object] = (),
) -> MessageWrapper: ...
@overload
def FedAHPStrategy(
    strategy: LegacyStrategy,
    model: nn.Module | None = None,
    example_inputs: Any = None,
    run_config: Mapping[str, Any] | None = None,
    plugins: Iterable[object] = (),
) -> LegacyWrapper: ...
def FedAHPStrategy(
    strategy: Strategy | LegacyStrategy,
    model: nn.Module | None = None,
    example_inputs: Any = None,
    run_config: Mapping[str, Any] | None = None,
    plugins: Iterable[object] = (),
) -> MessageWrapper | LegacyWrapper:
    """A strategy of the same API as `strategy`, which compresses as `run_config` says.

    Training starts from the app's initial arrays. With `model`, which gives the architecture, and
    `example_inputs`, a tuple of arguments for its `forward`, it prunes too.
    """
    if not isinstance(strategy, Strategy | LegacyStrategy):
        raise ahp.UsageError(f"{strategy!r} is no Flower strategy. Pass one, such as FedAvg().")
    if not isinstance(model, nn.Module | None):
        raise ahp.ModelError(
            f"The model is a {type(model).__name__}, and only a torch.nn.Module can be pruned. "
            "Leave it out: FedAHPStrategy(strategy, run_config=context.run_config)."
        )
    if model is None and example_inputs is not None:
        raise ahp.UsageError("There are example_inputs, but no model to prune. Pass the model too.")
    run_config = run_config or {}
    wrapper = MessageWrapper if isinstance(strategy, Strategy) else LegacyWrapper
    settings = _settings(run_config)
    if settings is None:
        return wrapper(strategy, model, None)
    privacy.arrangement_of(strategy, settings.config)  # its refusals need no run
    if wrapper is LegacyWrapper and not settings.config.num_rounds:
        config = settings.config.replace(num_rounds=run_config.get("num-server-rounds"))
        if not config.num_rounds:
            lost = "nothing is exported"
            if not config.has_target:  # any other prune could come too late to recover
                config, lost = config.replace(rho_total=0.0), "nothing is pruned, nor exported"
            log(
                WARNING,
                "FedAHP: Flower does not tell this kind of strategy how many rounds there are, so "
                f"{lost}. Set num-server-rounds or fedahp-num-rounds in the run config.",
            )
        settings = replace(settings, config=config)
    return wrapper(strategy, model, Job(strategy, model, example_inputs, settings, list(plugins)))


def _settings(run_config: Mapping[str, Any]) -> Settings | None:
    settings = read_settings(run_config, "fedahp-", own=["greeting-timeout"])
    if settings is None:
        return None
    for key, value in run_config.items():
        if key.lower().startswith("fedahp.") and value != "":
            raise ahp.ConfigError(
                f"The run config has the nested key '{key}', which Flower can drop when "
                f"--run-config is given twice. Write it as '{key.replace('.', '-')}'."
            )
    timeout = settings.own.setdefault("greeting-timeout", _GREETING_SECONDS)
    if type(timeout) not in (int, float) or not timeout > 0:
        raise ahp.ConfigError(
            f"fedahp-greeting-timeout cannot be {timeout!r}. Give a number of seconds above 0."
        )
    return settings
