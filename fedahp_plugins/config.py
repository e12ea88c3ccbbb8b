"""The options: one flat, typed set, the same for every host."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from fedahp_plugins.errors import ConfigError
from fedahp_plugins.methods import METHODS
from fedahp_plugins.metrics import goal_of
from fedahp_plugins.options import Options, as_word, nearest


class Config(Options):
    """Options for a run; docs/options.md explains each. Some defaults depend on `method`."""

    method: str = "fedahp"
    seed: int = Field(default=0, ge=0, lt=2**63)
    num_rounds: int | None = Field(default=None, ge=1)
    plugins: tuple[str, ...] = ()
    local_keys: tuple[str, ...] = ()
    metric: str | None = None
    metric_goal: Literal["max", "min"] | None = None
    log: str | None = None
    checkpoint: str | None = None

    codec: bool = False
    compression: float = Field(default=1.0, ge=0.01, le=8)

    start: Literal["send", "held", "seed"] = "send"
    aggregation: Literal["auto", "mean", "updates"] = "auto"
    privacy: Literal["none", "secure", "central", "local"] = "none"

    rho_min: float = Field(default=0.0, ge=0, lt=1)
    rho_max: float = Field(default=0.5, ge=0, lt=1)
    alpha: float = Field(default=0.5, ge=0, le=1)
    bounds: Literal["previous", "current"] = "previous"
    eta: float = Field(default=1.0, gt=0)

    rho_total: float = Field(default=0.6, ge=0, lt=1)
    target_flops: float | None = Field(default=None, gt=0, le=1)
    target_parameters: float | None = Field(default=None, gt=0, le=1)
    r_stab: float = Field(default=0.002, gt=0)
    patience: int = Field(default=5, ge=1)
    importance: Literal["filter", "group"] = "filter"
    prune_frozen: bool = False
    guard: bool = False
    guard_rounds: int = Field(default=10, ge=2)

    stragglers: bool = False
    deadline: float | None = Field(default=None, gt=0)
    min_steps: float = Field(default=0.1, gt=0, le=1)
    min_keep: float = Field(default=0.125, gt=0, le=1)

    fedlp_share: float = Field(default=0.5, gt=0, le=1)
    lth_every: int = Field(default=10, ge=1)
    stc_share: float = Field(default=0.01, gt=0, le=1)
    lottery_accuracy: float = Field(default=0.5, ge=0, le=1)

    def __init__(self, **options: Any) -> None:
        method = as_word(options.get("method", "fedahp") or "")
        if method not in METHODS:
            raise ConfigError(f"There is no method '{method}'. {nearest(method, METHODS)}")
        options = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
        chosen = {*options}
        super().__init__(**METHODS[method].defaults | options | {"method": method})
        self.model_fields_set.intersection_update(chosen)  # so that `replace` can change method

    @classmethod
    def from_mapping(cls, options: Mapping[str, Any], prefix: str = "", **defaults: Any) -> Config:
        """From a host's settings, such as `{"fedahp-rho-max": "0.3"}` with prefix "fedahp-".

        Keys without the prefix are the host's own. Case does not matter, nor "-" against "_".
        """
        ours: dict[str, Any] = {}
        for key, value in options.items():
            if as_word(key).startswith(as_word(prefix)):
                name = as_word(key).removeprefix(as_word(prefix)).replace("-", "_")
                if ours.setdefault(name, value) != value:
                    raise ConfigError(f"The option '{key}' is set twice, differently. Keep one.")
        return cls(**defaults | ours)

    @property
    def is_summed(self) -> bool:
        """Whether the server gets only the mean of the clients' vectors."""
        return self.privacy in ("secure", "central")

    @property
    def has_target(self) -> bool:
        """Whether a size was ordered."""
        return bool(self.target_flops or self.target_parameters)

    def _check_together(self) -> None:
        if self.rho_min > self.rho_max:
            raise ConfigError(
                f"rho_min ({self.rho_min}) is above rho_max ({self.rho_max}), so no upload ratio "
                "lies between them. Lower rho_min, or raise rho_max."
            )
        if self.metric and not (self.metric_goal or goal_of(self.metric)):
            raise ConfigError(
                f"We cannot tell whether a higher '{self.metric}' is better. "
                "Set metric_goal to 'max' or 'min'."
            )
        if self.metric is None and self.metric_goal is not None:
            raise ConfigError("metric_goal is set, but not the metric that it is for. Set metric.")
        if (self.codec or self.stragglers) and METHODS[self.method].own_coding:
            raise ConfigError(
                f"The method '{self.method}' makes its own downloads, so they cannot be coded or "
                "narrowed. Leave the options codec and stragglers off."
            )
        if self.deadline and not self.stragglers:
            raise ConfigError("A deadline does nothing by itself. Turn stragglers on.")
