"""An hour of an unedited script under `safetrain run --patch`, with checkpoints. It fails unless memory stays flat.

    python benchmarks/soak.py [--minutes 60] [--leak]

The memory of all the command's processes is read from outside, after each round. Growth is the slope over all but the
first tenth of the run. The script's live heap is shown too, which leaves out what malloc keeps free. --leak has the
script keep a MiB a round, to show that the check can fail.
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
    """Return the minutes, the steps, the MiB in all and those of the live heap, at the end of each round."""
    command = [sys.executable, "-m", "safetrain", "run", "--patch", "--checkpoint-dir", f"{folder}/checkpoints"]
    command += [ROOT / "benchmarks/soak_script.py", folder, str(minutes), str(leak)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        started, tree, samples = time.monotonic(), ProcessTree(process.pid), []
        for number, line in enumerate(process.stdout, 1):
            steps, heap = map(int, line.split())
            samples.append(((time.monotonic() - started) / 60, steps, tree.usage(exact=True) / MIB, heap / MIB))
            if number % ROUNDS_A_REPORT == 0:
                minute, _, mib, live = map(statistics.median, zip(*samples[-ROUNDS_A_REPORT:]))
                print(f"minute {minute:.0f}, round {number:,}: {mib:.1f} MiB, {live:.1f} live", file=sys.stderr)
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
    minutes, steps, *series = zip(*samples[len(samples) // 10 :])
    slopes = [60 * statistics.linear_regression(minutes, mib).slope for mib in series]
    title = f"MiB, over {len(samples):,} rounds and {steps[-1]:,} steps in {minutes[-1]:.0f} minutes"
    heading(title, "memory", "after a tenth", "at the end", "highest", "growth an hour")
    for name, mib, slope in zip(("all processes", "live heap"), series, slopes):
        row(name, *(f"{each:.1f}" for each in (mib[0], mib[-1], max(mib), slope)))
    sys.exit("Memory grew." if max(slopes) > FLAT_MIB_AN_HOUR else 0)
