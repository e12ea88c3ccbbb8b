"""Read our options from Flower's run config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import fedahp_plugins as ahp

_PREFIX = "fedahp-"
_GREETING_SECONDS = 300


@dataclass(frozen=True)
class Settings:
    config: ahp.Config
    #: A folder for the compact final model.
    export: str | None
    greeting_timeout: float


def read(run_config: Mapping[str, Any]) -> Settings | None:
    """None if we are switched off."""
    # Flower needs each key declared and has no null, so "" stands for the default.
    options = {k.lower().replace("_", "-"): v for k, v in run_config.items() if v != ""}
    if str(options.get(f"{_PREFIX}method")).strip().lower() == "off":
        return None
    for key in options:
        if key.startswith("fedahp."):
            raise ahp.ConfigError(
                f"The run config has the nested key '{key}', which Flower can drop when "
                f"--run-config is given twice. Write it as '{key.replace('.', '-')}'."
            )
    export = options.pop(f"{_PREFIX}export", None)
    timeout = options.pop(f"{_PREFIX}greeting-timeout", _GREETING_SECONDS)
    if type(timeout) not in (int, float) or not timeout > 0:
        raise ahp.ConfigError(
            f"fedahp-greeting-timeout cannot be {timeout!r}. Give a number of seconds above 0."
        )
    config = ahp.Config.from_mapping(options, _PREFIX)
    if config.bounds == "current":
        raise ahp.ConfigError(
            'fedahp-bounds = "current" needs a second exchange in each round, which Flower\'s '
            'strategies do not make. Leave it at "previous".'
        )
    return Settings(config, None if export is None else str(export), timeout)
