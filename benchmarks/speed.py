"""Training speed beside model.fit, plain and hand-tuned, beside Keras on JAX, and beside the limit.

    python benchmarks/speed.py [--tables TABLE ...] [--workloads NAME ...] [--rounds 3] [--jax PYTHON] [--save FILE]

    whole    a whole run, with tracing and compiling counted
    steady   a step once warm; with --jax, the Python of an environment that has jax and keras, beside JAX too
    plans    jit="auto" beside jit=False and jit=True

Each run has its own process, and the ways take turns. SafeTrainer runs with its bar and its guard on, and Keras with
its bar off.
"""

import argparse
import collections
import functools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import timing
from harness import heading, one_round, ratio, row, spread
from limit import limit
from timing import Timing
from workloads import WORKLOADS

import safetrain

OURS, DEFAULT, LIMIT = "SafeTrainer", "default `fit`", "the limit"
TUNED = {
    "`fit`, 32 steps a call": {"steps_per_execution": 32},
    "the same with XLA": {"steps_per_execution": 32, "jit_compile": True},
}
JAX = {"JAX `fit`": 1, "JAX, 32 steps a call": 32}
FORCED = {"`jit=False`": False, "`jit=True`": True}


def safe_fit(name, jit="auto"):
    trainer_of = functools.partial(safetrain.SafeTrainer, jit=jit)
    return timing.timed(name, trainer_of, whole=jit == "auto", verbose="auto")


def keras_fit(name, compile_args):
    return timing.timed(name, **compile_args)


def jax_fit(name, python, steps_per_execution):
    command = [python, timing.__file__, name, str(steps_per_execution)]
    printed = subprocess.check_output(command, env={**os.environ, "KERAS_BACKEND": "jax"})
    return Timing(*json.loads(printed))


def ways_for(name, tables, jax):
    ways = {OURS: (safe_fit, name)}
    if "plans" in tables:
        ways |= {label: (safe_fit, name, jit) for label, jit in FORCED.items()}
    if "steady" in tables:
        ways |= {LIMIT: (limit, name), **{label: (jax_fit, name, jax, steps) for label, steps in JAX.items() if jax}}
    if "whole" in tables:
        ways |= {label: (keras_fit, name, options) for label, options in {DEFAULT: {}, **TUNED}.items()}
    return ways


def best(samples, labels):
    return min((samples[label] for label in labels), key=statistics.median)


def whole(results):
    labels = [OURS, DEFAULT, *TUNED]
    heading("Seconds a run", "workload", *labels, "against default", "against the best tuned")
    for name, runs in results.items():
        seconds = {label: [run.whole for run in runs[label]] for label in labels}
        ratios = [ratio(peer, seconds[OURS]) for peer in (seconds[DEFAULT], best(seconds, TUNED))]
        row(name, *map(spread, seconds.values()), *(f"**{each:.1f}×**" for each in ratios))


def steady(results):
    jax = [label for label in JAX if label in next(iter(results.values()))]
    labels = [OURS, LIMIT, *jax]
    heading("µs a step", "workload", *labels, "time over the limit's", *["speed against the best JAX"] * bool(jax))
    for name, runs in results.items():
        step = {label: [run.step * 1e6 for run in runs[label]] for label in labels}
        ratios = [ratio(step[OURS], step[LIMIT]), *([ratio(best(step, jax), step[OURS])] if jax else [])]
        row(name, *(spread(samples, 0) for samples in step.values()), *(f"**{each:.2f}×**" for each in ratios))


def plans(results):
    heading("Seconds a run", "workload", '`jit="auto"`', *FORCED, "time over the best forced")
    for name, runs in results.items():
        seconds = {label: [run.whole for run in runs[label]] for label in (OURS, *FORCED)}
        row(name, *map(spread, seconds.values()), f"**{ratio(seconds[OURS], best(seconds, FORCED)):.2f}×**")


TABLES = {"whole": whole, "steady": steady, "plans": plans}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jax", metavar="PYTHON")
    parser.add_argument("--save", type=Path, metavar="FILE")
    args = parser.parse_args()
    results = {name: collections.defaultdict(list) for name in args.workloads}
    for number in range(args.rounds):
        for name, runs in results.items():
            print(f"Round {number + 1}: {name}", file=sys.stderr)
            for label, run in one_round(ways_for(name, args.tables, args.jax), number).items():
                runs[label].append(run)
        if args.save:
            args.save.write_text(json.dumps(results))
    for table in args.tables:
        TABLES[table](results)
