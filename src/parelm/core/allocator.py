"""Spares a command's process most of its page faults, and the threads that only wait."""

import ctypes
import gc
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # Of glibc's mallopt.
SMALL_PROCESS = 1.1e9  # Bytes.


def collect_seldom() -> None:
    """Importing and tokenizers make millions of objects, and hardly any garbage. It is for commands alone."""
    gc.set_threshold(50_000)


def reuse_memory() -> None:
    """glibc hands each large tensor back to the kernel, which then has to clear it again page by page.

    It changes the whole process, so only commands call it. Call it before PyTorch is imported.
    """
    # By default an idle thread spins for milliseconds, on a core that another program or our own search could use.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    collect_seldom()
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        library = ctypes.CDLL(None)
        library.mallopt(_MMAP_MAX, 0)
        library.mallopt(_TRIM_THRESHOLD, -1)  # Never.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for large tensors.


def release_memory(above: float = 0.0) -> None:
    """Hands back what is free, between steps whose tensors differ in size and so would not reuse it.

    Taking it again costs time, so nothing is done unless the process holds `above` so many bytes.
    """
    import psutil

    held = psutil.Process().memory_info()
    if platform.libc_ver()[0] == "glibc" and held.rss - getattr(held, "shared", 0) > above:
        ctypes.CDLL(None).malloc_trim(0)
