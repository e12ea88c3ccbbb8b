"""Read our options from among a host's settings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

from fedahp_plugins.config import Config
from fedahp_plugins.errors import ConfigError
from fedahp_plugins.options import as_word


@dataclass(frozen=True)
class Settings:
    config: Config
    #: A folder for the compact final model.
    export: str | None
    #: Those of the adapter's own options that are set.
    own: dict[str, Any]


def read_settings(
    options: Mapping[str, Any], prefix: str = "", own: Iterable[str] = (), **defaults: Any
) -> Settings | None:
    """None if the method is "off". `own` names the adapter's options, which `Config` lacks.

    Keys without `prefix` are the host's. Case does not matter, nor "-" against "_".
    """
    # Flower's run config has no null, so "" stands for the default.
    rest = {key: value for key, value in options.items() if value != ""}

    def keys_of(name: str) -> list[str]:
        return [key for key in rest if as_word(key) == as_word(prefix + name)]

    # YAML reads a bare off as false.
    if any(rest[key] is False or as_word(rest[key]) == "off" for key in keys_of("method")):
        return None
    taken = {name: rest.pop(key) for name in ("export", *own) for key in keys_of(name)}
    export = taken.pop("export", None)
    if not isinstance(export, str | PathLike | None):
        raise ConfigError(f"The option 'export' cannot be {export!r}. Name a folder.")
    config = Config.from_mapping(rest, prefix, **defaults)
    require_one_exchange(config)
    return Settings(config, None if export is None else fspath(export), taken)


def require_one_exchange(config: Config) -> None:
    if config.bounds == "current":
        raise ConfigError(
            "bounds is 'current', which needs a second exchange in each round, and only "
            "fedahp_loop.Federation makes one. Leave it at 'previous'."
        )


def require_no_privacy(config: Config, host: str) -> None:
    if config.is_summed:
        raise ConfigError(
            f"privacy is '{config.privacy}', but {host} has no masks and no noise, so nothing "
            "would be private. Use Flower, or Server and Client with a secure sum of your own."
        )
