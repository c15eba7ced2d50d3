"""examples/session_loop.py as the user runs it, and under `safetrain run`.

    python benchmarks/session_loop.py

Memory is that of all the command's processes together, and its growth is the slope over the run's second half.
"""

import subprocess
import sys
import tempfile

import psutil
from harness import MIB, ROOT, heading, row, slope

from safetrain.memory.usage import usage_of

STEPS, STEPS_A_LINE = 30_000, 1000
LAUNCHERS = {
    "`python`": [sys.executable],
    "`safetrain run --memory-limit 2GiB --restarts 20`": [
        *(sys.executable, "-m", "safetrain", "run"),
        *("--memory-limit", "2GiB", "--restarts", "20"),
    ],
}


def measure(launcher):
    """Return the MiB at each line that the example prints, but for the last, when it may be gone."""
    samples = []
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, ROOT / "examples/session_loop.py", folder, "--steps", str(STEPS)]
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            for _ in range(STEPS // STEPS_A_LINE - 1):
                if not process.stdout.readline():
                    sys.exit(f"It ended early: {command}")
                family = [process, *process.children(recursive=True)]
                samples.append(sum(usage_of(each.pid) for each in family) / MIB)
            process.communicate()
    return samples[len(samples) // 2 :]


if __name__ == "__main__":
    heading(f"{STEPS:,} steps", "started by", "MiB", "MiB per 1,000 steps")
    for name, launcher in LAUNCHERS.items():
        mib = measure(launcher)
        row(name, f"{max(mib):.0f}", f"{slope(mib):.3f}")
