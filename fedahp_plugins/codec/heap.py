"""Get memory for large tensors, and hand freed memory back to the system.

glibc keeps the gaps that freed tensors leave, and cannot always fit the next tensor of that size
into one. Between a large model's tensors, the gaps add up to one or two models.
"""

from __future__ import annotations

import ctypes
import gc
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from fedahp_plugins.codec.layout import Layout

#: For a smaller model the gaps do not matter, and reusing them is faster.
_LARGE_MODEL = 1 << 24
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_trim = getattr(_libc, "malloc_trim", None)
_HUGE_PAGE, _MADV_HUGEPAGE = 1 << 21, 14


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """In huge pages, if there are any: mapping small ones takes longer than filling them."""
    tensor = torch.empty(size=shape, dtype=dtype)
    if _libc and tensor.nbytes >= 2 * _HUGE_PAGE:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), tensor.nbytes - skipped
        _libc.madvise(start, ctypes.c_size_t(length), _MADV_HUGEPAGE)
    return tensor


def is_large(layout: Layout) -> bool:
    return layout.size > _LARGE_MODEL


def trim(layout: Layout, cycles: bool = False) -> None:
    """Call before a step that allocates a whole model. Collecting `cycles` first is slow."""
    if is_large(layout):
        if cycles:
            gc.collect()
        if _trim:
            _trim(ctypes.c_size_t(0))
