"""Tells glibc's allocator how training uses memory. With another C library this does nothing."""

import ctypes
import platform

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Every step frees and asks for the same few megabytes. Handing them back each time costs a fault a page."""
    if _LIBC:
        _LIBC.mallopt(_TRIM_THRESHOLD, 128 << 20)
        _LIBC.mallopt(_MMAP_THRESHOLD, 16 << 20)


def release_freed_memory() -> None:
    if _LIBC:
        _LIBC.malloc_trim(0)
