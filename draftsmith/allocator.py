"""Sparing a CPU's training step its page faults. This affects the whole process, so only a command asks for it."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def reuse_freed_memory() -> None:
    """A step makes and frees many large tensors, and by default each gets fresh pages from the kernel.

    torch reads its variable when it makes its first tensor, so this must come before that.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc takes
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
