"""Peak memory over the rounds of examples/graph_per_task.py, by what is done between them. Linux only.

    python benchmarks/graph_per_task.py {nothing,clear_session,run_scope} [--rounds 30] [--mib 400]

A round's peak is the kernel's high-water mark of RSS, reset before the round, less the libraries that are mapped.
"""

import argparse
import gc
import runpy
import tempfile
from pathlib import Path

import keras
import tensorflow as tf

EXAMPLE = Path(__file__).parents[1] / "examples/graph_per_task.py"


def peak_mib():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return (int(status["VmHWM"].split()[0]) - int(status["RssFile"].split()[0])) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("method", choices=["nothing", "clear_session", "run_scope"])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--mib", type=int, default=400)
    args = parser.parse_args()
    scoped = runpy.run_path(EXAMPLE)["run_task"]
    run_task = scoped if args.method == "run_scope" else scoped.__wrapped__
    peaks = []
    with tempfile.TemporaryDirectory() as directory:
        for task in range(args.rounds):
            Path("/proc/self/clear_refs").write_text("5")
            run_task(task, directory, args.mib)
            if args.method == "clear_session":
                keras.utils.clear_session(free_memory=False)
                gc.collect()
            peaks.append(peak_mib())
    print("| TensorFlow | method | rounds | second round's peak | highest peak | ratio |\n" + "|---" * 6 + "|")
    figures = f"{peaks[1]:,.0f} MiB | {max(peaks):,.0f} MiB | {max(peaks) / peaks[1]:.2f}"
    print(f"| {tf.__version__} | {args.method} | {args.rounds} | {figures} |")


if __name__ == "__main__":
    main()
