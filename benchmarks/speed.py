"""Whole training runs, with tracing and compiling counted, beside model.fit and an eager loop.

    python benchmarks/speed.py [WORKLOAD ...] [--repeats N]
    python benchmarks/speed.py --plans        jit="auto" beside jit=False and jit=True
    python benchmarks/speed.py --guard        what the default memory guard costs

Each run has its own process, and the ways take turns. SafeTrainer runs with its bar and its guard on, and Keras with
its bar off. The eager loop would take many minutes, so it is timed on 60 steps and scaled up.
"""

import argparse
import statistics
import time

import keras
import tensorflow as tf
from harness import fresh, heading, row
from workloads import WORKLOADS

import safetrain

EAGER_STEPS = 60


def keras_fit(name, compile_args):
    work = WORKLOADS[name]
    (x, y), model = work.data(), work.model(**compile_args)
    start = time.perf_counter()
    model.fit(x, y, batch_size=work.batch_size, epochs=work.epochs, verbose=0)
    return time.perf_counter() - start


def safe_fit(name, trainer_args):
    work = WORKLOADS[name]
    (x, y), model = work.data(), work.model()
    start = time.perf_counter()
    safetrain.SafeTrainer(model, **trainer_args).fit(x, y, batch_size=work.batch_size, epochs=work.epochs)
    return time.perf_counter() - start


def eager_loop(name, _):
    work = WORKLOADS[name]
    (x, y), model = work.data(), work.model()
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for step in range(-2, EAGER_STEPS):
        if step == 0:
            start = time.perf_counter()
        rows = slice(first := step % work.steps * work.batch_size, first + work.batch_size)
        with tf.GradientTape() as tape:
            loss = loss_of(y[rows], model(x[rows], training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return (time.perf_counter() - start) / EAGER_STEPS * work.steps * work.epochs


PEERS = {
    "SafeTrainer": (safe_fit, {}),
    "default `fit`": (keras_fit, {}),
    "`fit`, 32 steps a call": (keras_fit, {"steps_per_execution": 32}),
    "the same with XLA": (keras_fit, {"steps_per_execution": 32, "jit_compile": True}),
    "eager loop": (eager_loop, None),
}
PLANS = {f"jit={jit!r}": (safe_fit, {"jit": jit}) for jit in ("auto", False, True)}


def compare(names, ways, repeats):
    heading(f"Seconds a run, median of {repeats} (range), and as a multiple of the first column", "workload", *ways)
    for name in names:
        rounds = [[fresh(run, name, options) for run, options in ways.values()] for _ in range(repeats)]
        cells, ours = [], statistics.median(times[0] for times in rounds)
        for times in zip(*rounds):
            spread = f" ({min(times):.1f}–{max(times):.1f})" if repeats > 1 else ""
            ratio = f" **{statistics.median(times) / ours:.1f}×**" if cells else ""
            cells.append(f"{statistics.median(times):.1f}{spread}{ratio}")
        row(name, *cells)


def guard_cost(pairs=60):
    """Time one warm trainer with and without its guard in turn, as two XLA programs differ by more than that."""
    work = WORKLOADS["small_mlp"]
    (x, y), trainer = work.data(), safetrain.SafeTrainer(work.model(), jit=True)
    seconds = {safetrain.MemoryGuard(limit): [] for limit in ("auto", None)}
    for turn in range(pairs + 1):
        for trainer._guard in list(seconds)[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            trainer.fit(x, y, batch_size=work.batch_size, epochs=3, verbose=0)
            seconds[trainer._guard].append(time.perf_counter() - start)
    return statistics.median(on / off for on, off in list(zip(*seconds.values()))[1:]) - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--plans", action="store_true")
    parser.add_argument("--guard", action="store_true")
    args = parser.parse_args()
    if args.guard:
        print(f"The default guard costs {fresh(guard_cost):+.1%} on small_mlp (median of 60 pairs of fits).")
    else:
        compare(args.workloads or WORKLOADS, PLANS if args.plans else PEERS, args.repeats)
