"""Spares a training process most of its page faults."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # Of glibc's mallopt.


def reuse_memory() -> None:
    """glibc hands each large tensor back to the kernel, which then has to clear it again page by page.

    It changes the whole process, so only commands call it. Call it before PyTorch is imported.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        library = ctypes.CDLL(None)
        library.mallopt(_MMAP_MAX, 0)
        library.mallopt(_TRIM_THRESHOLD, -1)  # Never.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for large tensors.


def release_memory() -> None:
    """Hands back what is free, between steps whose tensors differ in size and so would not reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
