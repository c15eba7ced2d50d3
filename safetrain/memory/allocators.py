"""The live heap of an allocator that was preloaded in place of glibc's, which is the only one that psutil reads."""

import ctypes
import functools
import sys
from collections.abc import Callable


@functools.cache
def preloaded() -> Callable[[], int] | None:
    """Return a function that reads the bytes handed out by tcmalloc or jemalloc, if this process runs on one."""
    if sys.platform != "linux":
        return None
    process = ctypes.CDLL(None)
    if hasattr(process, "MallocExtension_GetNumericProperty"):
        return functools.partial(_of_tcmalloc, process)
    return functools.partial(_of_jemalloc, process) if hasattr(process, "mallctl") else None


def _of_tcmalloc(process: ctypes.CDLL) -> int:
    value = ctypes.c_size_t()
    process.MallocExtension_GetNumericProperty(b"generic.current_allocated_bytes", ctypes.byref(value))
    return value.value


def _of_jemalloc(process: ctypes.CDLL) -> int:
    value, size = ctypes.c_size_t(1), ctypes.c_size_t(ctypes.sizeof(ctypes.c_size_t))
    process.mallctl(b"epoch", None, None, ctypes.byref(value), size)  # its figures are as of the last such call
    process.mallctl(b"stats.allocated", ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value
