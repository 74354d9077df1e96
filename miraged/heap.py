"""Keeps a long-lived process no bigger than what it holds.

glibc keeps what is freed, apart for each thread, so every burst would raise the size for good.
"""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None)


def share() -> None:
    """Before any thread starts. Only the first thread's arena can be given back whole."""
    _libc.mallopt(_M_ARENA_MAX, 1)
    # Buffers come and go with every read, and fresh pages for each would cost more than the read.
    _libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
    _libc.mallopt(_M_TRIM_THRESHOLD, 4 << 20)


def give_back() -> None:
    _libc.malloc_trim(0)
