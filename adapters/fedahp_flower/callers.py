"""What lies around our call. Flower gives no other sign of a workflow, a wrapper or a mod."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType


def calling_objects() -> list[object]:
    """Those whose methods this call has passed through."""
    methods = (frame for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",))
    return [frame.f_locals.get("self") for frame in methods]


def calling_flower_modules() -> set[str]:
    """The last part of each one's name, which is the same in both of Flower's APIs."""
    names = (str(frame.f_globals.get("__name__")) for frame in _frames())
    return {name.rpartition(".")[2] for name in names if name.startswith("flwr.")}


def has_local_noise(call_next: object) -> bool:
    """Whether `LocalDpMod` is among the mods after ours, which Flower chains as closures."""
    while inspect.isfunction(call_next):
        chain = inspect.getclosurevars(call_next).nonlocals
        if any(kind.__name__ == "LocalDpMod" for kind in type(chain.get("_mod")).__mro__):
            return True
        call_next = chain.get("_ffn")
    return False


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
