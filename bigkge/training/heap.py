"""Tells glibc how training uses memory. With another C library, no advice is given."""

import ctypes
import mmap
import platform

import torch
from torch import Tensor

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_HUGE_PAGES = 14


def keep_freed_memory() -> None:
    """Every step frees and asks for the same few megabytes. Handing them back each time costs a fault a page."""
    if _LIBC:
        _LIBC.mallopt(_TRIM_THRESHOLD, 128 << 20)
        _LIBC.mallopt(_MMAP_THRESHOLD, 16 << 20)


def release_freed_memory() -> None:
    if _LIBC:
        _LIBC.malloc_trim(0)


def empty_table(shape: tuple[int, ...], device: str) -> Tensor:
    """On huge pages where it can be. Rows are used at random, so on small ones most would need a page-table walk."""
    table = torch.empty(shape, device=device)
    if _LIBC and table.is_cpu:
        skip = -table.data_ptr() % mmap.PAGESIZE
        pages = max(0, table.nbytes - skip) // mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(table.data_ptr() + skip), ctypes.c_size_t(pages * mmap.PAGESIZE), _HUGE_PAGES)
    return table
