"""One long fit with validation, checkpoints and callbacks. It fails unless memory stays flat.

    python benchmarks/soak.py [--minutes 30] [--leak]

Growth is the slope over all but the first tenth of the run. --leak adds a callback that keeps each epoch's weights, to
show that the check can fail.
"""

import argparse
import dataclasses
import statistics
import sys
import tempfile
import time
from pathlib import Path

import keras
from harness import MIB, heading, heap_mib, row
from workloads import WORKLOADS

import safetrain

# History, and each checkpoint's copy of it, grow by a few numbers an epoch.
FLAT_MIB_AN_HOUR = 20


class Recorder(keras.callbacks.Callback):
    def __init__(self, minutes):
        super().__init__()
        self.started, self.minutes, self.samples = time.monotonic(), minutes, []

    def on_epoch_end(self, epoch, logs=None):
        minutes = (time.monotonic() - self.started) / 60
        self.samples.append((minutes, safetrain.memory_usage() / MIB, heap_mib()))
        if minutes >= self.minutes:
            self.model.stop_training = True


def soak(folder, minutes, leak):
    work = dataclasses.replace(WORKLOADS["regularised_mlp"], rows=250_000)
    (x, y), model, recorder, kept = work.data(), work.model(), Recorder(minutes), []
    callbacks = [
        keras.callbacks.CSVLogger(folder / "log.csv"),
        keras.callbacks.TensorBoard(folder / "board"),
        keras.callbacks.ModelCheckpoint(folder / "last.weights.h5", save_weights_only=True),
        keras.callbacks.ReduceLROnPlateau(patience=50, min_lr=1e-5),
        keras.callbacks.EarlyStopping(patience=10**6, restore_best_weights=True),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: leak and kept.append(model.get_weights())),
        recorder,
    ]
    with safetrain.SafeTrainer(model, checkpoint_dir=folder / "checkpoints") as trainer:
        trainer.fit(x, y, work.batch_size, epochs=10**6, validation_split=0.1, callbacks=callbacks, verbose=0)
    return recorder.samples, int(model.optimizer.iterations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--leak", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        samples, steps = soak(Path(folder), args.minutes, args.leak)
    minutes, *series = zip(*samples[len(samples) // 10 :])
    slopes = [60 * statistics.linear_regression(minutes, mib).slope for mib in series]
    title = f"{len(samples):,} epochs and {steps:,} steps in {minutes[-1]:.0f} minutes"
    heading(title, "MiB", "after a tenth", "at the end", "highest", "growth an hour")
    for name, mib, slope in zip(["the process", "its live heap"], series, slopes):
        row(name, *(f"{each:.1f}" for each in (mib[0], mib[-1], max(mib), slope)))
    sys.exit("Memory grew." if max(slopes) > FLAT_MIB_AN_HOUR else 0)
