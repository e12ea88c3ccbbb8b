"""What a client says of itself before its first download."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fedahp_plugins.codec.entropy import damaged
from fedahp_plugins.errors import ConfigError
from fedahp_plugins.protocol.frame import Kind, reading, seal, unseal

_MAX_LIMIT = 2**53


@dataclass(frozen=True)
class Greeting:
    #: Of each of the starting weights that it has.
    checksums: list[int]
    max_parameters: int | None = None

    def seal(self) -> bytes:
        return seal(Kind.GREETING, [self.checksums, self.max_parameters])

    @classmethod
    def unseal(cls, data: bytes) -> Greeting:
        with reading():
            checksums, limit = unseal(data, Kind.GREETING)[1]
            if any(type(n) is not int for n in [*checksums, *([] if limit is None else [limit])]):
                raise damaged("it holds something other than whole numbers")
        return cls(checksums, limit)


def as_limit(value: Any) -> int | None:
    """A user's `max_parameters`. A config file may give 2e6 as a float, or as text."""
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        number = float(value)
        if not isinstance(value, bool) and 1 <= number <= _MAX_LIMIT and number.is_integer():
            return int(number)
    raise ConfigError(
        f"max_parameters cannot be {value!r}. Give the most parameters that the client can hold, "
        "as a whole number such as 2000000."
    )
