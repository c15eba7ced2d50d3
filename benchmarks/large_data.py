"""Data and outputs of 4 GiB that stay on disk: python benchmarks/large_data.py FOLDER [fit] [keras] [rows] [predict]

It writes 16 GiB into FOLDER, and leaves them there for the next run. The rows are sorted by class.
"""

import sys
import time
from pathlib import Path

import h5py
import numpy as np
import zarr
from harness import fresh, heading, readings, row

ROWS, WIDTH, CLASSES, CHUNK_ROWS, SHARDS, BATCH = 1 << 20, 1024, 10, 256, 40, 256
SHAPE, CHUNKS = (ROWS, WIDTH), (CHUNK_ROWS, WIDTH)


def labels(rows=ROWS):
    return np.arange(rows) * CLASSES // rows


def write(folder):
    if (folder / "done").exists():
        return
    folder.mkdir(exist_ok=True)
    rng, y = np.random.default_rng(0), labels()
    centres = rng.normal(size=(CLASSES, WIDTH)).astype("float32") / 16
    x = np.lib.format.open_memmap(folder / "x.npy", "w+", "float32", SHAPE)
    with h5py.File(folder / "x.h5", "w") as file:
        copies = [
            x,
            file.create_dataset("x", SHAPE, "float32", chunks=CHUNKS),
            zarr.open(folder / "x.zarr", mode="w", shape=SHAPE, chunks=CHUNKS, dtype="float32"),
        ]
        for start in range(0, ROWS, 8192):
            piece = rng.standard_normal((8192, WIDTH), "float32") + centres[y[start : start + 8192]]
            for copy in copies:
                copy[start : start + 8192] = piece
    for number, part in enumerate(np.array_split(x, SHARDS)):
        np.save(folder / f"part{number:02}.npy", part)
    (folder / "done").touch()


def opened(folder, kind):
    import safetrain

    return {
        "memory map": lambda: np.load(folder / "x.npy", mmap_mode="r"),
        "HDF5": lambda: h5py.File(folder / "x.h5")["x"],
        "zarr": lambda: zarr.open(folder / "x.zarr", mode="r"),
        "40 shards": lambda: safetrain.shards(sorted(folder.glob("part*.npy"))),
    }[kind]()


def warm(folder, kind):
    """Read the data's files once, so that the disk's speed doesn't count."""
    for path in folder.glob({"memory map": "x.npy", "HDF5": "x.h5", "zarr": "x.zarr/c/*/*"}.get(kind, "part*.npy")):
        with open(path, "rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def classifier():
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(256, "relu"), keras.layers.Dense(CLASSES)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


def measured(work):
    """Return the seconds, and the peak in MiB above the start."""
    from safetrain import memory_usage

    start = time.perf_counter()
    with readings(less=memory_usage(), every=0.01) as taken:
        work()
    return time.perf_counter() - start, max(mib for _, mib in taken)


def fit(folder, kind, with_keras=False):
    from safetrain import SafeTrainer

    model, x, y = classifier(), opened(folder, kind), labels()
    warm(folder, kind)
    seconds, peak = measured(lambda: (model if with_keras else SafeTrainer(model)).fit(x, y, BATCH, verbose=0))
    return seconds, peak, model.evaluate(opened(folder, "memory map")[::100], y[::100], verbose=0)[1]


def first_steps(folder, rows):
    """Measure the first steps on a huge file. The file has no chunk written, so takes no room."""
    from safetrain import SafeTrainer

    with h5py.File(folder / "empty.h5", "w") as file:
        x, y = file.create_dataset("x", (rows, WIDTH), "float32", chunks=CHUNKS), labels(rows)
        trainer = SafeTrainer(classifier())
        return measured(lambda: trainer.fit(x, y, BATCH, steps_per_epoch=600, verbose=0))[1]


def predict(folder, way):
    import keras

    from safetrain import SafeTrainer

    model, x = keras.Sequential([keras.Input((16,)), keras.layers.Dense(WIDTH)]), np.ones((ROWS, 16), "float32")
    trainer, out = SafeTrainer(model), np.lib.format.open_memmap(folder / "out.npy", "w+", "float32", SHAPE)
    try:
        return measured(
            {
                "`model.predict`": lambda: model.predict(x, BATCH, verbose=0),
                "`predict(out=memory_map)`": lambda: trainer.predict(x, BATCH, verbose=0, out=out),
                "`iter_predict`": lambda: sum(map(len, trainer.iter_predict(x, BATCH))),
            }[way]
        )
    finally:
        (folder / "out.npy").unlink()


def main(folder, *parts):
    folder, parts = Path(folder), parts or ("fit", "keras", "rows", "predict")
    write(folder)
    columns = ("data", "seconds", "beside a memory map", "peak above the start, MiB", "accuracy")
    if "fit" in parts:
        heading("One shuffled epoch on 4 GiB", *columns)
        times = []
        for kind in ("memory map", "HDF5", "zarr", "40 shards"):
            seconds, peak, accuracy = fresh(fit, folder, kind)
            times.append(seconds)
            row(kind, f"{seconds:.1f}", f"{seconds / times[0]:.2f}×", f"{peak:,.0f}", f"{accuracy:.3f}")
    if "keras" in parts:
        heading("The same with model.fit", *columns)
        seconds, peak, accuracy = fresh(fit, folder, "HDF5", True)
        row("HDF5", f"{seconds:.1f}", "", f"{peak:,.0f}", f"{accuracy:.3f}")
    if "rows" in parts:
        heading("600 shuffled steps on an HDF5 file", "rows", "peak above the start, MiB")
        for rows in (ROWS, 10 * ROWS):
            row(f"{rows:,}", f"{fresh(first_steps, folder, rows):,.0f}")
    if "predict" in parts:
        heading("4 GiB of predictions", "", "seconds", "peak above the start, MiB")
        for way in ("`model.predict`", "`predict(out=memory_map)`", "`iter_predict`"):
            seconds, peak = fresh(predict, folder, way)
            row(way, f"{seconds:.1f}", f"{peak:,.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
