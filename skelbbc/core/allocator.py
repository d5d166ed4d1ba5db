"""Keeping freed memory in the process, for loops that allocate the same tensors again and again."""

import ctypes
import os
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the options' numbers in glibc's malloc.h
_KEPT, _LARGEST = 2**31 - 1, 2**28  # bytes: in all, and of one tensor


@cache
def keep_freed_memory() -> None:
    """By default glibc returns a pass's tensors to the system, which zeroes their pages again for the next pass. That
    takes up to a third of the time. A process that was given its own `MALLOC_…_` variables is left as it is."""
    if platform.libc_ver()[0] == "glibc" and not {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & {*os.environ}:
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_MMAP_THRESHOLD, _LARGEST) or mallopt(_MMAP_THRESHOLD, _LARGEST // 8):  # the limit before 2.35
            mallopt(_TRIM_THRESHOLD, _KEPT)
