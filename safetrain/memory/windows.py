"""Windows's own figure for the memory that is left. psutil's needs performance counters, which may be turned off."""

import ctypes


class MemoryStatusEx(ctypes.Structure):
    """The `MEMORYSTATUSEX` of <sysinfoapi.h>."""

    _fields_ = [
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("total_physical", ctypes.c_uint64),
        ("available_physical", ctypes.c_uint64),
        ("commit_limit", ctypes.c_uint64),
        ("commit_left", ctypes.c_uint64),
        ("rest", ctypes.c_uint64 * 3),
    ]


def status() -> MemoryStatusEx:
    found = MemoryStatusEx(length=ctypes.sizeof(MemoryStatusEx))
    vars(ctypes)["windll"].kernel32.GlobalMemoryStatusEx(ctypes.byref(found))
    return found
