"""Checks safetrain's assumptions on a real Mac, in about a minute and under 2 GiB. Paste its output into a report.

    python scripts/check_mac.py

It runs on other systems too, where it skips what needs macOS or a GPU.
"""

import os
import platform
import re
import subprocess
import sys
import tempfile

import numpy as np
from checks import MIB, main, training_is_flat

import safetrain
from safetrain import metal
from safetrain.memory import format_size, memory_usage


def usage_agrees_with_top():
    if platform.system() != "Darwin":
        return None, "needs macOS"
    command = ["top", "-l", "1", "-pid", str(os.getpid()), "-stats", "mem"]
    number, unit = re.findall(r"^(\d+)([BKMG])", subprocess.check_output(command, text=True), re.MULTILINE)[-1]
    theirs, ours = int(number) * 1024 ** "BKMG".index(unit), memory_usage()
    return abs(ours - theirs) < 0.1 * theirs, f"{format_size(ours)} here, {format_size(theirs)} in top"


def an_array_counts():
    before = memory_usage()
    array = np.ones(256 * MIB, "uint8")
    rise = memory_usage() - before
    return rise > 0.8 * array.nbytes, f"256 MiB added {format_size(rise)}"


def a_memory_map_does_not_count():
    with tempfile.TemporaryFile() as file:
        file.truncate(256 * MIB)
        before = memory_usage()
        mapped = np.memmap(file, mode="r")
        mapped[::4096].sum()
        rise = memory_usage() - before
    return rise < 32 * MIB, f"256 MiB added {format_size(rise)}"


def a_tensor_on_the_gpu_counts():
    if not metal.active():
        return None, "needs tensorflow-metal"
    import tensorflow as tf

    before = memory_usage()
    with tf.device("GPU:0"):
        tensor = tf.fill([64 * MIB], 1.0)
        float(tf.reduce_sum(tensor))
    rise = memory_usage() - before
    return rise > 200 * MIB, f"256 MiB added {format_size(rise)}"


def dense_and_relu_agree_with_numpy():
    fault = metal.wrong_results()
    return fault is None, fault or "they do"


def the_hard_limit_stops_a_native_call():
    program = "import safetrain\nwith safetrain.MemoryGuard('300MiB', kill=True): b'x' * 2**30"
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    return child.returncode != 0 and "over its limit" in child.stderr, child.stderr.partition("\n")[0]


def an_isolated_call_returns():
    pid = safetrain.isolated(os.getpid, timeout=120)()
    return pid != os.getpid(), f"from process {pid}"


CHECKS = [
    usage_agrees_with_top,
    an_array_counts,
    a_memory_map_does_not_count,
    a_tensor_on_the_gpu_counts,
    dense_and_relu_agree_with_numpy,
    the_hard_limit_stops_a_native_call,
    an_isolated_call_returns,
    training_is_flat,
]


if __name__ == "__main__":
    main(CHECKS)
