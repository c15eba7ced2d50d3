"""How often the doctor is right, how long it takes, and what watching costs. Needs Linux.

    python benchmarks/doctor.py verdicts [--script SECONDS] [FILE.py ...]
    python benchmarks/doctor.py alarms [--runs 20] [FILE.py ...]
    python benchmarks/doctor.py overhead [--rows 4096]

The programs are those of tests/doctor/programs.py, or else the given files, each of which defines `round_(i)`.
Each run has a process of its own, forked after TensorFlow is imported and before it runs anything.
"""

import argparse
import collections
import functools
import itertools
import multiprocessing
import runpy
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import tensorflow as tf

from safetrain import MemoryGuard, diagnose
from safetrain.doctor.child import Doctor
from safetrain.doctor.report import DoctorReport
from tests.doctor import programs

FORK = multiprocessing.get_context("fork")
FIT = """
import keras, numpy as np
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(1)])
model.compile("adam", "mse", jit_compile=False)
x = np.ones(({rows}, 64), "float32")

def round_(i):
    model.fit(x, x[:, :1], verbose=0)
"""


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, FORK) as pool:
        return pool.submit(timed, function, *args).result()


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def load(name):
    if name.endswith(".py"):
        round_, numbers = runpy.run_path(name)["round_"], itertools.count()
        return lambda: round_(next(numbers))
    return (programs.HEALTHY.get(name) or programs.LEAKS[name].program)()


def as_function(name):
    return diagnose(load(name))


def as_script(name, seconds, rounds=10**9):
    with tempfile.TemporaryDirectory() as folder:
        script, report = programs.__file__, Path(folder, "report.json")
        if name.endswith(".py"):
            script = str(Path(folder, Path(name).name))
            Path(script).write_text(f"{Path(name).read_text()}\nfor i in range({rounds}):\n    round_(i)\n")
        child = FORK.Process(target=watch_script, args=([script, name], report, seconds))
        child.start()
        child.join()
        seen = DoctorReport.from_json(report.read_text())
    if seen.ending == "failed":
        raise RuntimeError(seen.summary)
    return seen.diagnosis


def watch_script(argv, report, seconds):
    sys.argv = argv
    doctor = Doctor(argv[0], report, seconds, limit=None)
    doctor._guard = MemoryGuard("1.5GiB")  # the supervisor's job, which a fork doesn't have
    doctor.run()


def unwatched(name, rounds):
    round_ = load(name)
    for _ in range(rounds):
        round_()


def verdicts(args):
    examine = functools.partial(as_script, seconds=args.script) if args.script else as_function
    for name in args.files or programs.LEAKS:
        found, seconds = in_fresh_process(examine, name)
        causes = ", ".join(finding.cause for finding in found.findings) or found.headline
        leak = programs.LEAKS.get(name)
        mark = leak and ("right" if (found.cause, found.where) == (leak.cause, leak.where) else "WRONG")
        line = found.findings[0].code if found.findings else ""
        print(f"{Path(name).stem:34} {seconds:5.1f} s  {causes:20} {mark or line}", flush=True)


def alarms(args):
    busy = FORK.Process(target=spin, daemon=True)
    busy.start()
    for name in args.files or programs.HEALTHY:
        answers = collections.Counter(in_fresh_process(as_function, name)[0].headline for _ in range(args.runs))
        print(f"{Path(name).stem:42} {dict(answers)}", flush=True)
    busy.kill()


def spin():
    while True:
        pass


def overhead(args):
    """Time the same 15 fits, model building included, with and without the doctor, in turns."""
    with tempfile.TemporaryDirectory() as folder:
        name = str(Path(folder, "fit.py"))
        Path(name).write_text(FIT.format(rows=args.rows))
        ways = {
            "unwatched": (unwatched, name, 15),
            "diagnose": (as_function, name),
            "doctor": (as_script, name, 60, 15),
        }
        runs = [{way: in_fresh_process(*call)[1] for way, call in ways.items()} for _ in range(args.runs)]
    for way in ways:
        ratios = sorted(run[way] / run["unwatched"] for run in runs)
        seconds = statistics.median(run[way] for run in runs)
        print(f"{way:10} {seconds:5.2f} s  {statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["verdicts", "alarms", "overhead"])
    parser.add_argument("files", nargs="*")
    parser.add_argument("--script", type=float, metavar="SECONDS", help="watch as `safetrain doctor` does")
    parser.add_argument("--runs", type=int, help="20 for alarms and 5 for overhead, unless given")
    parser.add_argument("--rows", type=int, default=4096, help="the size of a fit in `overhead`")
    args = parser.parse_intermixed_args()
    args.runs = args.runs or (20 if args.what == "alarms" else 5)
    print(f"TensorFlow {tf.__version__}", flush=True)
    {"verdicts": verdicts, "alarms": alarms, "overhead": overhead}[args.what](args)


if __name__ == "__main__":
    main()
