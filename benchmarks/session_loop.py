"""examples/session_loop.py as the user runs it, and under `safetrain run`.

    python benchmarks/session_loop.py

Memory is that of all the command's processes together, and its growth is the slope over the run's second half.
"""

import subprocess
import sys
import tempfile
import time

import psutil
from harness import MIB, ROOT, heading, row, slope

from safetrain.memory.usage import usage_of

STEPS, STEPS_A_LINE = 60_000, 1000
LAUNCHERS = {
    "`python`": [sys.executable],
    "`safetrain run --memory-limit 2GiB --restarts 20`": [
        *(sys.executable, "-m", "safetrain", "run"),
        *("--memory-limit", "2GiB", "--restarts", "20"),
    ],
}


def measure(launcher):
    """Return the clock and the MiB at each line that the example prints, but for the last, when it may be gone."""
    samples = []
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, ROOT / "examples/session_loop.py", folder, "--steps", str(STEPS)]
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            for _ in range(STEPS // STEPS_A_LINE - 1):
                if not process.stdout.readline():
                    sys.exit(f"It ended early: {command}")
                family = [process, *process.children(recursive=True)]
                samples.append((time.perf_counter(), sum(usage_of(each.pid) for each in family) / MIB))
            process.communicate()
    return zip(*samples[len(samples) // 2 :])


if __name__ == "__main__":
    heading(f"{STEPS:,} steps", "started by", "µs a step", "MiB", "MiB per 1,000 steps")
    for name, launcher in LAUNCHERS.items():
        clock, mib = measure(launcher)
        row(name, f"{slope(clock) / STEPS_A_LINE * 1e6:.0f}", f"{max(mib):.0f}", f"{slope(mib):.3f}")
