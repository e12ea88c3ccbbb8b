"""Hand freed memory back to the system.

glibc keeps the gaps that freed tensors leave, and cannot always fit the next tensor of that size
into one. Between a large model's tensors, the gaps add up to one or two models.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Collection, Iterator
from typing import TypeVar

from fedahp_plugins.codec.layout import Layout

#: For a smaller model the gaps do not matter, and reusing them is faster.
_LARGE_MODEL = 1 << 24
_TRIMS_PER_PASS = 8
_T = TypeVar("_T")
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def is_large(layout: Layout) -> bool:
    return layout.size > _LARGE_MODEL


def trimming(items: Collection[_T], layout: Layout) -> Iterator[_T]:
    """For a pass over the tensors that keeps a little of each, and so leaves gaps."""
    for index, item in enumerate(items, 1):
        yield item
        if index % (len(items) // _TRIMS_PER_PASS + 1) == 0:
            trim(layout)


def trim(layout: Layout, cycles: bool = False) -> None:
    """Call before a step that allocates a whole model. Collecting `cycles` first is slow."""
    if is_large(layout):
        if cycles:
            gc.collect()
        if _trim:
            _trim(ctypes.c_size_t(0))
