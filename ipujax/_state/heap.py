"""Gives freed memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """glibc keeps freed arrays of up to 32 MiB for reuse, so a CPU state that has been replaced would still count."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
