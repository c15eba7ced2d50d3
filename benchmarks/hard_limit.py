"""How far one 4 GiB native allocation gets past a 1 GiB hard limit, and what the supervisor costs. Linux only.

    python benchmarks/hard_limit.py [--repeats N]

The peak is the kernel's own high-water mark of the killed process (ru_maxrss), so no sampling can miss it. That
figure includes mapped libraries, which the limit doesn't count; they are measured just before and subtracted.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

MIB = 2**20
LIMIT = 1024 * MIB

ALLOCATIONS = {
    "tf.fill": ("import tensorflow as tf; tf.fill([8], 1.0)", "tf.fill([2**30], 1.0)"),
    "np.ones": ("import numpy as np", "np.ones(2**30, 'float32')"),
}
SCRIPT = """
import contextlib, psutil, safetrain.memory
{set_up}
with {guard}:
    me = psutil.Process()
    print(me.memory_info().rss - safetrain.memory.memory_usage(), me.pid, *(c.pid for c in me.children()), flush=True)
    input()
    {allocate}
"""


def measure(script, supervised):
    """Return the overshoot, the watching process's RSS, and the number of processes left."""
    run = ["-m", "safetrain", "run", "--memory-limit", f"{LIMIT}B"] if supervised else []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *run, script], text=True, **pipes) as process:
        libraries, *pids = map(int, process.stdout.readline().split())
        watcher = psutil.Process(process.pid if supervised else pids[1]).memory_info().rss
        members = list(map(psutil.Process, pids))
        print(file=process.stdin, flush=True)
        _, status, resources = os.wait4(process.pid, 0)
        if "over its limit" not in process.stderr.read():
            raise SystemExit(f"The allocation was not stopped: wait status {status}.")
    _, alive = psutil.wait_procs(members, timeout=5)
    left = sum(member.status() != psutil.STATUS_ZOMBIE for member in alive)
    return resources.ru_maxrss * 1024 - libraries - LIMIT, watcher, left


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print("| allocation | stopped by | worst overshoot | watcher's RSS | processes left |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "allocate.py")
        for name, (set_up, allocate) in ALLOCATIONS.items():
            for supervised in (True, False):
                guard = (
                    "contextlib.nullcontext()" if supervised else f"safetrain.memory.MemoryGuard({LIMIT}, kill=True)"
                )
                script.write_text(SCRIPT.format(set_up=set_up, guard=guard, allocate=allocate))
                overshoot, watcher, left = map(max, zip(*(measure(script, supervised) for _ in range(repeats))))
                way = "`safetrain run`" if supervised else "`kill=True`"
                print(
                    f"| `{name}` | {way} | {overshoot / MIB:.0f} MiB | {watcher / MIB:.0f} MiB | {left} |", flush=True
                )


if __name__ == "__main__":
    main()
