"""Find the other mods around a handler, and refuse those whose guarantee we would break."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator

from flwr.clientapp.typing import ClientAppCallable

import fedahp_plugins as ahp
from fedahp_flower.envelope import REFUSAL

_DIFFERENTIAL = (
    "differential privacy needs each update as it was clipped and noised, while we round it and "
    "send its gradient norm too"
)
#: By a part of the name of Flower's module that defines them.
_REASONS = {
    "secure_aggregation": "secure aggregation hides each update, and we must decode each one",
    "centraldp_mods": _DIFFERENTIAL,
    "localdp_mod": _DIFFERENTIAL,
}


def refuse_privacy_mods(call_next: ClientAppCallable) -> None:
    for mod in _mods_around(call_next):
        for kind in (mod,) if inspect.isfunction(mod) else type(mod).__mro__:
            for part in _REASONS.keys() & kind.__module__.split("."):
                raise ahp.ConfigError(
                    f"The mod {kind.__name__} {REFUSAL}: {_REASONS[part]}. "
                    'Remove it, or set fedahp-method = "off".'
                )


def _mods_around(call_next: ClientAppCallable) -> Iterator[object]:
    """Flower lists them nowhere: it chains closures, each over a `_mod` and the next `_ffn`."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if "_mod" in frame.f_code.co_freevars:
            yield frame.f_locals["_mod"]
    while inspect.isfunction(call_next) and "_mod" in call_next.__code__.co_freevars:
        link = inspect.getclosurevars(call_next).nonlocals
        yield link["_mod"]
        call_next = link["_ffn"]
