"""A process's physical footprint on macOS: the Memory column of Activity Monitor.

Unlike RSS it counts compressed and swapped pages, and the buffers that Metal holds for the process.
"""

import ctypes
import functools
import os

_RUSAGE_INFO_V0 = 0


class RusageInfoV0(ctypes.Structure):
    """The `struct rusage_info_v0` of <sys/resource.h>."""

    _fields_ = (
        ("ri_uuid", ctypes.c_uint8 * 16),
        ("ri_user_time", ctypes.c_uint64),
        ("ri_system_time", ctypes.c_uint64),
        ("ri_pkg_idle_wkups", ctypes.c_uint64),
        ("ri_interrupt_wkups", ctypes.c_uint64),
        ("ri_pageins", ctypes.c_uint64),
        ("ri_wired_size", ctypes.c_uint64),
        ("ri_resident_size", ctypes.c_uint64),
        ("ri_phys_footprint", ctypes.c_uint64),
        ("ri_proc_start_abstime", ctypes.c_uint64),
        ("ri_proc_exit_abstime", ctypes.c_uint64),
    )


def footprint(pid: int) -> int:
    """Return the footprint in bytes of any process of this user, or raise OSError."""
    info = RusageInfoV0()
    if _libproc().proc_pid_rusage(pid, _RUSAGE_INFO_V0, ctypes.byref(info)) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"proc_pid_rusage({pid}): {os.strerror(code)}")
    return int(info.ri_phys_footprint)


@functools.cache
def _libproc() -> ctypes.CDLL:
    return ctypes.CDLL("/usr/lib/libproc.dylib", use_errno=True)
