"""Training speed and memory on models of real size, beside model.fit, Keras on JAX, and PyTorch.

    python benchmarks/large.py [--tables TABLE ...] [--workloads NAME ...] [--rounds 5]
                               [--jax PYTHON] [--torch PYTHON] [--xla-on-convolutions] [--save FILE]

    steady   a step once warm, and the start before it
    plans    jit="auto" beside jit=False and jit=True
    rewrites what each rewrite gains, on a workload that it suits; only if asked for
    memory   the peak of resnet20 and mobilenet at batch 256

Each way trains in its own process, and they take turns, an epoch each. --jax and --torch name the Python of an
environment that has jax and keras, or torch and numpy.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import ROOT, fresh, heading, ratio, readings, row, spread
from large_workloads import LARGE, WORKLOADS

import safetrain

OURS, DEFAULT, XLA, JAX, TORCH = "SafeTrainer", "default `fit`", "`fit` with XLA", "JAX `fit`", "PyTorch"
FORCED = {"`jit=False`": False, "`jit=True`": True}
# A way that takes this many times as long as default `fit` has shown enough after one turn.
HOPELESS = 2.5
# On a CPU, XLA takes many minutes over these, and JAX is XLA too.
CONVOLUTIONAL = ("resnet20", "mobilenet", "text_cnn", "frozen_backbone", "frozen_convnext", "plain_conv")
SUITED = {
    "resnet20": ("convolutions",),
    "mobilenet": ("depthwise convolutions", "Adam"),
    "frozen_backbone": ("BatchNormalization",),
    "gpt": ("EinsumDense", "attention", "GELU", "cross-entropy"),
    "bilstm": ("recurrent layers",),
    "frozen_convnext": ("grouped convolutions",),
    "vit": ("absorbed attention",),
    "narrow_vit": ("attention with dropout",),
    "mixer": ("LayerNormalization", "Dropout", "transposes"),
}


def commands(name, args, scratch):
    """Return each way's command, and its Keras back end."""
    work = WORKLOADS[name]

    def with_keras(options, python=sys.executable, backend="tensorflow"):
        return [python, ROOT / "benchmarks/large_keras.py", name, json.dumps(options)], backend

    ways = {DEFAULT: with_keras({}), OURS: with_keras({"trainer": {}})}
    tries_xla = name not in CONVOLUTIONAL or args.xla_on_convolutions
    if "plans" in args.tables:
        ways |= {label: with_keras({"trainer": {"jit": jit}}) for label, jit in FORCED.items() if tries_xla or not jit}
    if "rewrites" in args.tables:
        ways |= {each: with_keras({"trainer": {}, "without": each}) for each in SUITED.get(name, ())}
    if "steady" in args.tables:
        if tries_xla:
            ways[XLA] = with_keras({"compile": {"jit_compile": True}})
        if args.jax and tries_xla:
            ways[JAX] = with_keras({}, args.jax, "jax")
        if args.torch and name in LARGE:
            np.savez(data := scratch / "data.npz", **dict(zip("xy", work.data())))
            ways[TORCH] = [args.torch, ROOT / "benchmarks/large_torch.py", name, data, str(work.batch_size)], ""
    return ways


@contextlib.contextmanager
def worker(command, backend):
    environment = {**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def in_turns(name, args):
    """Return for each way the seconds of its first epoch, and the ms a step in each later one."""
    with contextlib.ExitStack() as stack:
        scratch, workers, results = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}, {}
        for label, command in commands(name, args, scratch).items():
            workers[label] = stack.enter_context(worker(*command))
            results[label] = {"start": float(workers[label].stdout.readline()), "steps": []}
        for number in range(args.rounds):
            for label in list(workers)[:: -1 if number % 2 else 1]:
                time.sleep(0.05)  # the last worker's threads spin for a while
                print(file=workers[label].stdin, flush=True)
                results[label]["steps"].append(1000 * float(workers[label].stdout.readline()) / WORKLOADS[name].steps)
                if label != OURS and min(results[label]["steps"]) > HOPELESS * max(results[DEFAULT]["steps"]):
                    del workers[label]
        return results


def best(ways, labels):
    return min((ways[label]["steps"] for label in labels if label in ways), key=statistics.median)


def speedup(theirs, ours):
    each = [this / that for this, that in zip(theirs, ours)]
    return f"**{ratio(theirs, ours):.2f}×**" + (f" ({min(each):.2f}–{max(each):.2f})" if len(each) > 1 else "")


def steady(results):
    labels = [OURS, DEFAULT, XLA, JAX, TORCH]
    heading("ms a step", "workload", *labels)
    for name, ways in results.items():
        row(name, *(spread(ways[label]["steps"], 0) if label in ways else "" for label in labels))
    heading("SafeTrainer's speed", "workload", *(f"against {each}" for each in (DEFAULT, "the best tuned", JAX, TORCH)))
    for name, ways in results.items():
        peers = [
            ways[DEFAULT]["steps"],
            best(ways, [DEFAULT, XLA]),
            *(ways.get(label, {}).get("steps") for label in (JAX, TORCH)),
        ]
        row(name, *(speedup(peer, ways[OURS]["steps"]) if peer else "" for peer in peers))
    heading("Seconds of the first epoch, with tracing and compiling", "workload", *labels)
    for name, ways in results.items():
        row(name, *(f"{ways[label]['start']:.1f}" if label in ways else "" for label in labels))


def plans(results):
    heading("ms a step", "workload", '`jit="auto"`', *FORCED, "time over the best forced")
    for name, ways in results.items():
        cells = [spread(ways[label]["steps"], 0) if label in ways else "" for label in (OURS, *FORCED)]
        row(name, *cells, f"**{ratio(ways[OURS]['steps'], best(ways, FORCED)):.2f}×**")


def rewrites(results):
    heading("A step with a rewrite, beside one without", "rewrite", "workload", "speed")
    for name, ways in results.items():
        for each in SUITED.get(name, ()):
            row(each, name, speedup(ways[each]["steps"], ways[OURS]["steps"]))


def peak_mib(name, is_ours):
    work = LARGE[name].at_batch_size(256, steps=3)
    (x, y), model = work.data(), work.model()
    with readings(less=safetrain.memory_usage()) as taken:
        (safetrain.SafeTrainer(model) if is_ours else model).fit(x, y, batch_size=256, verbose=0)
    return max(mib for _, mib in taken)


def memory():
    heading("Peak MiB at batch 256, above the model and the data", "workload", OURS, DEFAULT, "share")
    for name in ("resnet20", "mobilenet"):
        ours, theirs = ([fresh(peak_mib, name, is_ours) for _ in range(3)] for is_ours in (True, False))
        row(name, spread(ours, 0), spread(theirs, 0), f"**{ratio(ours, theirs):.2f}×**")


TIMED = {"steady": steady, "plans": plans, "rewrites": rewrites}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=[*TIMED, "memory"], default=["steady", "plans", "memory"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jax", metavar="PYTHON")
    parser.add_argument("--torch", metavar="PYTHON")
    parser.add_argument("--xla-on-convolutions", action="store_true")
    parser.add_argument("--save", type=Path, metavar="FILE")
    args = parser.parse_args()
    if timed := [table for table in args.tables if table in TIMED]:
        results = {name: in_turns(name, args) for name in args.workloads}
        if args.save:
            args.save.write_text(json.dumps(results))
        for table in timed:
            TIMED[table](results)
    if "memory" in args.tables:
        memory()
