"""Memory kept per trial of a sweep, by what is done between trials.

    python benchmarks/sweeps.py                                  every row, each in a process of its own
    python benchmarks/sweeps.py CASE METHOD [--trials N]         one row

Each trial builds a model and fits it. The figures are slopes over the trials after a warm-up, of the live heap
and of `memory_usage()`. Methods that leak get fewer trials by default, since their slope is plain early.
"""

import argparse
import gc
import statistics
import subprocess
import sys
import time

import keras
import numpy as np
import psutil
import tensorflow as tf

import safetrain
from safetrain.memory import live_heap, memory_usage
from safetrain.memory.usage import usage_of
from safetrain.runs.cleanup import run_scope
from safetrain.runs.isolated import isolated

MIB = 2**20
WARM_UP = 6
FEATURES = 400
ARCHITECTURES = ((512,), (256, 256), (384, 64))


class StraightThrough(keras.layers.Layer):
    def call(self, x):
        @tf.custom_gradient
        def binarize(x):
            return tf.sign(x), lambda upstream: upstream * tf.cast(tf.abs(x) < 1, x.dtype)

        return binarize(x)


def build(widths, *extra, jit=False):
    hidden = [keras.layers.Dense(width, "relu") for width in widths]
    model = keras.Sequential([keras.Input((FEATURES,)), *hidden, *extra, keras.layers.Dense(1)])
    model.compile("adam", "mse", jit_compile=jit)
    return model


def data(i, rows=64):
    x = np.random.default_rng(i).standard_normal((rows, FEATURES), dtype="float32")
    return x, x[:, :1]


def architectures(i):
    build(ARCHITECTURES[i % 3]).fit(*data(i), verbose=0)


def custom_gradient(i):
    build(ARCHITECTURES[i % 3], StraightThrough()).fit(*data(i), verbose=0)


def generator(i):
    x, y = data(i, rows=2048)
    signature = tf.TensorSpec((1024, FEATURES)), tf.TensorSpec((1024, 1))
    dataset = tf.data.Dataset.from_generator(lambda: zip(np.split(x, 2), np.split(y, 2)), output_signature=signature)
    build(ARCHITECTURES[i % 3]).fit(dataset, steps_per_epoch=2, shuffle=False, verbose=0)


def widths(i):
    build([400 + i] * 2).fit(*data(i), verbose=0)


def xla_widths(i):
    build([400 + i] * 2, jit=True).fit(*data(i), verbose=0)


def trainer_architectures(i):
    with safetrain.SafeTrainer(build(ARCHITECTURES[i % 3])) as trainer:
        trainer.fit(*data(i), verbose=0)


def trainer_widths(i):
    with safetrain.SafeTrainer(build([400 + i] * 2)) as trainer:
        trainer.fit(*data(i), verbose=0)


def clear_session(trial):
    def cleared(i):
        trial(i)
        keras.utils.clear_session(free_memory=False)
        gc.collect()

    return cleared


METHODS = {"nothing": lambda trial: trial, "clear_session": clear_session, "run_scope": run_scope, "isolated": isolated}
BASELINES = {"nothing": 15, "clear_session": 15}
TRIALS = {
    architectures: BASELINES | {"run_scope": 200},
    custom_gradient: BASELINES | {"run_scope": 200},
    generator: BASELINES | {"run_scope": 200},
    widths: BASELINES | {"run_scope": 60},
    xla_widths: BASELINES | {"isolated": 40},
    trainer_architectures: {"nothing": 15, "run_scope": 30},
    trainer_widths: {"run_scope": 60},
}
CASES = {case.__name__: case for case in TRIALS}


def total_usage():
    """Return the memory of this process and its children, among them the fork server of `isolated`."""
    return memory_usage() + sum(usage_of(child.pid) for child in psutil.Process().children())


def measure(case, method, trials):
    trial = METHODS[method](CASES[case])
    for i in range(WARM_UP):
        trial(i)
    heap, usage, start = [], [], time.perf_counter()
    for i in range(WARM_UP, WARM_UP + trials):
        trial(i)
        heap.append(live_heap() / MIB)
        usage.append(total_usage() / MIB)
    seconds = (time.perf_counter() - start) / trials
    slopes = (f"{statistics.linear_regression(range(trials), series).slope:.3f}" for series in (heap, usage))
    print("|", " | ".join([tf.__version__, case, method, str(trials), *slopes, f"{seconds:.2f}"]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", nargs="?", choices=CASES)
    parser.add_argument("method", nargs="?", choices=METHODS, default="run_scope")
    parser.add_argument("--trials", type=int)
    args = parser.parse_args()
    if args.case:
        measure(args.case, args.method, args.trials or TRIALS[CASES[args.case]].get(args.method, 15))
        return
    print("| TensorFlow | case | method | trials | heap, MiB a trial | usage, MiB a trial | s a trial |")
    print("|---" * 7 + "|", flush=True)
    for case, methods in TRIALS.items():
        for method in methods:
            subprocess.run([sys.executable, __file__, case.__name__, method], check=True)


if __name__ == "__main__":
    main()
