"""Peak memory on a large array, and growth over epochs and over calls, beside model.fit.

    python benchmarks/memory.py [peak] [scale] [growth]

The peak is the whole process's private memory, TensorFlow's import included, less the array if that is in memory.
model.fit needs about 5 GiB here. Growth is the slope of the live heap, after a warm-up of 10 rounds.
"""

import dataclasses
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from harness import MIB, fresh, heading, heap_mib, readings, row, slope
from workloads import WORKLOADS

import safetrain

DATA_MIB, FEATURES, ROUNDS, WARM_UP = 2000, 500, 200, 10
ROWS = DATA_MIB * MIB // (8 * FEATURES)
OWNERS = {"SafeTrainer": safetrain.SafeTrainer, "`model.fit`": lambda model: model}


def fill(x):
    rng = np.random.default_rng(0)
    for start in range(0, len(x), 4096):
        rng.random(out=x[start : start + 4096])
    return x


def peak_mib(owner, rows, path):
    work = WORKLOADS["wide_mlp"]
    x = np.load(path, mmap_mode="r")[:rows] if path else fill(np.empty((rows, FEATURES)))
    y = (x[:, -1] > x[:, -2]).astype("int32")
    with readings(less=0 if path else x.nbytes) as taken:
        OWNERS[owner](work.model()).fit(x, y, batch_size=work.batch_size, epochs=3, validation_split=0.1, verbose=0)
    return max(mib for _, mib in taken)


def peaks():
    heading(
        f"Peak MiB above a {DATA_MIB:,} MiB float64 array",
        "array",
        "SafeTrainer",
        "on a tenth of the rows",
        "`model.fit`",
    )
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "x.npy")
        fill(np.lib.format.open_memmap(file, "w+", "float64", (ROWS, FEATURES))).flush()
        for name, path in {"in memory": None, "memory-mapped": file}.items():
            runs = [("SafeTrainer", ROWS), ("SafeTrainer", ROWS // 10), ("`model.fit`", ROWS)]
            row(name, *(f"{fresh(peak_mib, owner, count, path):,.0f}" for owner, count in runs))


def one_epoch(rows):
    """Return the seconds for a first epoch of small_mlp and for a second one, and the peak MiB above the data."""
    work = dataclasses.replace(WORKLOADS["small_mlp"], rows=rows)
    (x, y), trainer, seconds = work.data(), safetrain.SafeTrainer(work.model()), []
    with readings(less=x.nbytes + y.nbytes, every=0.02) as taken:
        for _ in range(2):
            start = time.perf_counter()
            trainer.fit(x, y, batch_size=work.batch_size)
            seconds.append(time.perf_counter() - start)
    return *seconds, max(mib for _, mib in taken)


def scale():
    heading("Ten times the rows", "rows", "first epoch, s", "second, s", "peak MiB above the data", "the index, MiB")
    for rows in (640_000, 6_400_000):
        first, second, peak = fresh(one_epoch, rows)
        row(f"{rows:,}", f"{first:.2f}", f"{second:.2f}", f"{peak:.0f}", f"{4 * rows / MIB:.0f}")


def growth_mib(owner, over):
    work = WORKLOADS["small_mlp"]
    # More batches than one stack holds, so that each fit builds its pipeline.
    (x, y), model, heap = (part[:48_000] for part in work.data()), work.model(), []
    if owner == "`model.fit`":  # fewer rows, to save minutes
        x, y = x[:1200], y[:1200]
    trainer = OWNERS[owner](model)
    record = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: heap.append(heap_mib()))
    for _ in range(1 if over == "epoch" else ROUNDS + WARM_UP):
        epochs = ROUNDS + WARM_UP if over == "epoch" else 1
        trainer.fit(x, y, epochs=epochs, validation_split=0.2, callbacks=[record], verbose=0)
    return slope(heap[WARM_UP:])


def growth():
    heading(f"MiB of live heap a round, over {ROUNDS} rounds with validation", "round", *OWNERS)
    for name, over in {"an epoch": "epoch", "a `fit` call": "call"}.items():
        row(name, *(f"{fresh(growth_mib, owner, over):.4f}" for owner in OWNERS))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["peak", "scale", "growth"]:
        {"peak": peaks, "scale": scale, "growth": growth}[part]()
