"""Who is calling us. Flower gives no other sign of a workflow, wrapper or mod around ours."""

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


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
