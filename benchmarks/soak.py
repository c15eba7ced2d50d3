"""An hour of an unedited script under `safetrain run --patch`, with checkpoints. It fails unless memory stays flat.

    python benchmarks/soak.py [--minutes 60] [--leak]

The memory of all the command's processes is read from outside, after each round. Growth is the slope over all but the
first tenth of the run. --leak has the script keep a MiB a round, to show that the check can fail.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

from harness import MIB, ROOT, heading, row

from safetrain.memory.tree import ProcessTree

FLAT_MIB_AN_HOUR = 20
ROUNDS_A_REPORT = 20


def soak(folder, minutes, leak):
    """Return the minutes, the steps and the MiB at the end of each round."""
    command = [sys.executable, "-m", "safetrain", "run", "--patch", "--checkpoint-dir", f"{folder}/checkpoints"]
    command += [ROOT / "benchmarks/soak_script.py", folder, str(minutes), str(leak)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        started, tree, samples = time.monotonic(), ProcessTree(process.pid), []
        for number, line in enumerate(process.stdout, 1):
            samples.append(((time.monotonic() - started) / 60, int(line), tree.usage(exact=True) / MIB))
            if number % ROUNDS_A_REPORT == 0:
                typical = statistics.median(mib for *_, mib in samples[-ROUNDS_A_REPORT:])
                print(f"minute {samples[-1][0]:.0f}, round {number:,}: {typical:.1f} MiB", file=sys.stderr)
    if process.returncode:
        sys.exit("The script failed.")
    return samples


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--leak", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        samples = soak(folder, args.minutes, args.leak)
    minutes, steps, mib = zip(*samples[len(samples) // 10 :])
    slope = 60 * statistics.linear_regression(minutes, mib).slope
    title = f"MiB, over {len(samples):,} rounds and {steps[-1]:,} steps in {minutes[-1]:.0f} minutes"
    heading(title, "after a tenth", "at the end", "highest", "growth an hour")
    row(*(f"{each:.1f}" for each in (mib[0], mib[-1], max(mib), slope)))
    sys.exit("Memory grew." if slope > FLAT_MIB_AN_HOUR else 0)
