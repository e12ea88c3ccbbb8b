"""A frozen set of typed options whose errors name the nearest right one."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from fedahp_plugins.errors import ConfigError


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    def __init__(self, **options: Any) -> None:
        known = type(self).model_fields
        for name in sorted(options.keys() - known.keys()):
            raise ConfigError(f"There is no option '{name}'. {nearest(name, known)}")
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise ConfigError(" ".join(map(_explain, error.errors()))) from None
        self._check_together()

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some options changed."""
        return type(self)(**self.model_dump(exclude_unset=True) | changes)

    def _check_together(self) -> None:
        """Raise if options that are each in range contradict one another."""

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        declared = cls.model_fields[str(info.field_name)].annotation
        kinds = (declared, *get_args(declared))
        if isinstance(value, bool) and bool not in kinds:
            raise ValueError("is not an on/off option")
        if isinstance(value, str) and any(get_origin(kind) is Literal for kind in kinds):
            return as_word(value)
        if isinstance(value, str) and get_origin(declared) is tuple:
            # Run configs and command lines have no lists, so "a, b" is one.
            return tuple(item.strip() for item in value.split(",") if item.strip())
        return value


def as_word(text: object) -> str:
    return str(text).strip().lower().replace("_", "-")


def nearest(wrong: str, choices: Iterable[str], list_all: bool = True) -> str:
    """A sentence that names the closest right word, and the others."""
    names = sorted(choices)
    with_it = [name for name in names if as_word(wrong).strip("-") in as_word(name).split("-")]
    best = difflib.get_close_matches(wrong.lower(), with_it or names, n=1, cutoff=0)[0]
    return f"Did you mean '{best}'?" + (f" The choices are {', '.join(names)}." if list_all else "")


def _explain(error: Any) -> str:
    rule = error["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return f"The option '{error['loc'][0]}' cannot be {error['input']!r}: it {rule}."
