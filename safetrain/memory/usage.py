"""Readings of a process's memory. On each system, the figure is the one that the system runs out of."""

import contextlib
import functools
import os
import platform
import re
import sys
import time

import psutil

from safetrain.memory import allocators, macos

_WORTH_TRIMMING = 64 << 20
_WORTH_ANOTHER_LOOK = 16 << 20
_LARGEST_BLOCK_THAT_COUNTS = 31 << 20
_FILE_MAPPING = rb"(?ms)^(?:\S+ ){5} */(?!dev/|memfd:).*?^Rss: +(\d+).*?^Anonymous: +(\d+)"


def memory_usage() -> int:
    """Return the bytes that this process really costs the machine.

    That is its private memory on Linux, swapped or not; Activity Monitor's figure on macOS; and its commit
    charge on Windows. Unlike RSS, none counts a memory-mapped file, which the system can drop at any time.
    """
    return usage_of(os.getpid())


def usage_of(pid: int) -> int:
    """Return `memory_usage()` of any process. Raises OSError or psutil.Error if it is gone."""
    system = platform.system()
    if system == "Linux":
        private = _sum_fields(f"/proc/{pid}/status", b"RssAnon", b"RssShmem", b"VmSwap")
        if private is not None:
            return private
        rss = psutil.Process(pid).memory_info().rss  # gVisor, which imitates Linux, lacks those fields
        return rss - _mapped_files(pid, rss // _WORTH_ANOTHER_LOOK, int(time.monotonic()))
    if system == "Darwin":
        return macos.footprint(pid)
    info = psutil.Process(pid).memory_info()
    return info.vms if system == "Windows" else info.rss


def share_of(pid: int) -> int:
    """Return `usage_of(pid)` with each page divided among the forks that share it. Linux takes milliseconds."""
    try:
        share = _sum_fields(f"/proc/{pid}/smaps_rollup", b"Pss_Anon", b"Pss_Shmem", b"SwapPss")
    except OSError:
        share = None
    return usage_of(pid) if share is None else share


def live_heap() -> int | None:
    """Return the bytes that malloc has handed out and not got back, or None if it can't say (musl)."""
    if read := allocators.preloaded():
        return read()
    if not hasattr(psutil, "heap_info"):
        return None
    heap = psutil.heap_info()
    return heap.heap_used + heap.mmap_used


def trim() -> None:
    """Ask malloc to return its free memory to the system."""
    if hasattr(psutil, "heap_trim"):
        psutil.heap_trim()


def keep_for_reuse(nbytes: float) -> None:
    """Have glibc's malloc keep up to this much freed memory in all, and not fault it in again. `trim` still returns it.

    No setting changes. Once a block has been freed, each thread's heap keeps twice that size; so this frees one.
    """
    size = min(int(nbytes) // (2 * (os.cpu_count() or 1)), _LARGEST_BLOCK_THAT_COUNTS)
    bytes(size)  # its pages are never touched


class Trimmer:
    """A rate-limited `trim`: a call trims only if memory has risen by 64 MiB, and takes a fifth of the time at most."""

    def __init__(self) -> None:
        self._level = memory_usage()
        self._rested = 0.0

    def __call__(self) -> None:
        if (start := time.monotonic()) >= self._rested and memory_usage() > self._level + _WORTH_TRIMMING:
            trim()
            self._level, self._rested = memory_usage(), start + 4 * (time.monotonic() - start)


def gpu_memory() -> int | None:
    """Return the bytes of TensorFlow's tensors on all GPUs, or None if it isn't loaded or doesn't say."""
    tf = sys.modules.get("tensorflow")
    if tf is None or not tf.config.get_visible_devices("GPU"):
        return None
    try:
        in_use = sum(
            tf.config.experimental.get_memory_info(gpu.name)["current"] for gpu in tf.config.list_logical_devices("GPU")
        )
    except ValueError:  # the device's allocator keeps no statistics
        return None
    return in_use or None  # Metal's reports zero


@functools.lru_cache(maxsize=8)
def _mapped_files(pid: int, *_: int) -> int:
    """Return the resident bytes of mapped files. That takes milliseconds, so only new arguments bring a new look."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps", "rb") as file:
        mappings = re.findall(_FILE_MAPPING, file.read())
        return sum(int(resident) - int(anonymous) for resident, anonymous in mappings) * 1024
    return 0


def _sum_fields(path: str, *names: bytes) -> int | None:
    """Add up "Name: 123 kB" lines of a file in /proc. None if the first is absent."""
    with open(path, "rb", buffering=0) as file:
        text = file.read()
    total = 0
    for name in names:
        _, found, rest = text.partition(b"\n" + name + b":")
        if found:
            total += int(rest.split(None, 1)[0]) * 1024
        elif name == names[0]:
            return None
    return total
