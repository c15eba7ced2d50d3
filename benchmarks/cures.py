"""Unedited scripts under `safetrain run --patch`, beside plain Python, in turns.

python benchmarks/cures.py [--rounds 3] [PROGRAM...]

A program is timed from its first line after the imports. Its peak is the kernel's high-water mark, less mapped files.
"""

import argparse
import json
import subprocess
import sys

import harness
from cure_programs import PROGRAMS


def command(name, patched):
    python = [sys.executable, *["-m", "safetrain", "run", "--patch"] * patched]
    return [*python, str(harness.ROOT / "benchmarks/cure_programs.py"), name]


def run(name, patched):
    done = subprocess.run(command(name, patched), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    args = parser.parse_args()
    harness.heading("Seconds and MiB", "program", "patched", "plain", "speed", "patched peak", "plain peak")
    for name in args.programs:
        turns = [(True, False)[:: -1 if number % 2 else 1] for number in range(args.rounds)]
        rounds = [{patched: run(name, patched) for patched in turn} for turn in turns]
        ours, theirs = ([each[patched]["seconds"] for each in rounds] for patched in (True, False))
        peaks = [f"{max(each[patched]['peak'] for each in rounds):,.0f}" for patched in (True, False)]
        speed = f"**{harness.ratio(theirs, ours):.2f}×**"
        harness.row(name.replace("_", " "), harness.spread(ours), harness.spread(theirs), speed, *peaks)
