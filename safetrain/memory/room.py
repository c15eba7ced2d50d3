"""How much memory is left before the machine, or the container, runs out."""

import dataclasses
import functools
import os
import platform
import shutil
from pathlib import Path

import psutil

from safetrain.memory import cgroups, windows

ROOT = Path("/")


@dataclasses.dataclass(frozen=True)
class Room:
    """The memory that is left on the machine, in the container or in the SLURM job."""

    place: str  # "the machine", "the container" or "the SLURM job"
    total: int  # its RAM
    left: int  # what can still be allocated there, counting swap and whatever the system can reclaim


def room(used: int = 0) -> Room:
    """Return the least room that the machine, a control group or SLURM leaves a job that holds `used` bytes."""
    ram = psutil.virtual_memory()
    if platform.system() == "Darwin":
        return _mac_room(ram.total, ram.available, used)
    if platform.system() == "Windows":  # where the guard counts commit charge, and that runs out first
        return Room("the machine", ram.total, windows.status().commit_left)
    swap_left = _swap_left()
    rooms = [Room("the machine", ram.total, ram.available + swap_left)]
    groups = _own_groups(ROOT)
    if swap_left:
        swap_left = min([swap_left, *(left for group in groups if (left := group.swap_left()) is not None)])
    for group in groups:
        limit = group.limit()
        if limit is not None and limit < ram.total:  # version 1 writes "no limit" as a huge number
            rooms.append(Room("the container", limit, max(0, limit - group.held()) + swap_left))
    if (allocated := _slurm_allocation()) is not None and allocated < ram.total:
        rooms.append(Room("the SLURM job", allocated, max(0, allocated - used)))
    return min(rooms, key=lambda room: room.left)


def capacity() -> int:
    """Return the RAM that this process may use: the machine's, or less under a control group or SLURM."""
    limits = [*(group.limit() for group in _own_groups(ROOT)), _slurm_allocation()]
    return min([psutil.virtual_memory().total, *(limit for limit in limits if limit is not None)])


def oom_kills() -> int:
    """Return how many processes Linux has killed for memory since it booted; 0 on other systems."""
    return _counter(ROOT / "proc/vmstat", "oom_kill")


def _mac_room(total: int, available: int, used: int) -> Room:
    # macOS adds swap files until it hangs or reboots, so its own "free swap" says nothing. Allow as much swap as
    # there is RAM. The footprint has the same bound, for a leak that compresses so well that it is never swapped.
    swap_left = min(total - psutil.swap_memory().used, shutil.disk_usage(ROOT).free)
    return Room("the machine", total, max(0, min(available + max(0, swap_left), 2 * total - used)))


def swap_total() -> int:
    if platform.system() == "Windows":
        return (status := windows.status()).commit_limit - status.total_physical
    return psutil.swap_memory().total


def _slurm_allocation() -> int | None:
    """Return the job's memory on this node. Unless the site sets ConstrainRAMSpace, no control group shows it."""

    def number(name: str) -> int:
        return int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0

    return (number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE")) * 2**20 or None


def _swap_left() -> int:
    if platform.system() == "Linux":  # psutil would also parse /proc/vmstat, and warn where that is hidden
        return _counter(ROOT / "proc/meminfo", "SwapFree:") * 1024
    return psutil.swap_memory().free


def _counter(path: Path, name: str) -> int:
    try:
        words = path.read_text().split()
        return int(words[words.index(name) + 1])
    except (OSError, ValueError):
        return 0


_own_groups = functools.cache(cgroups.own_groups)
