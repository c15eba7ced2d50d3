"""small_mlp under tf.distribute: the time a step once warm, and each worker's live heap over 100 epochs.

    python benchmarks/distributed.py [devices] [workers] [restarts]

`restarts` has one worker leak, and then has one killed in mid-epoch, each under its own `safetrain run --restarts`.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from harness import fresh, heading, heap_mib, row, slope
from workloads import WORKLOADS

import safetrain
from examples.two_workers import loopback_cluster

WORK = WORKLOADS["small_mlp"]


def measured(owner, steps, epochs):
    """Return the µs a step, and the MiB an epoch, after the first tenth of the epochs."""
    x, y = (part[: steps * WORK.batch_size] for part in WORK.data())
    marks = []
    record = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: marks.append((time.perf_counter(), heap_mib())))
    owner.fit(x, y, batch_size=WORK.batch_size, epochs=epochs, callbacks=[record], verbose=0)
    times, heap = zip(*marks[epochs // 10 :])
    return statistics.median(np.diff(times)) / steps * 1e6, slope(heap)


def on_two_devices(ours):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = WORK.model()
    return measured(safetrain.SafeTrainer(model) if ours else model, steps=250, epochs=10)[0]


def devices():
    heading("MirroredStrategy on two logical CPU devices, µs a step", "SafeTrainer", "`model.fit`", "ratio")
    ours, theirs = (fresh(on_two_devices, each) for each in (True, False))
    row(f"{ours:,.0f}", f"{theirs:,.0f}", f"**{theirs / ours:.1f}×**")


def on_two_workers(*arguments, prefix=()):
    """Return what each worker printed last."""
    command = [sys.executable, *prefix, __file__, *arguments]
    started = [
        subprocess.Popen(command, env={**os.environ, "TF_CONFIG": config}, stdout=subprocess.PIPE, text=True)
        for config in loopback_cluster(2)
    ]
    return [json.loads(process.communicate()[0].splitlines()[-1]) for process in started]


def worker_model():
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        return WORK.model()


def timed_worker():
    print(json.dumps(measured(safetrain.SafeTrainer(worker_model()), steps=100, epochs=110)))


def workers():
    heading("Two worker processes on loopback", "worker", "µs a step", "MiB an epoch, over 100")
    for number, (microseconds, mib) in enumerate(on_two_workers("timed_worker")):
        row(number, f"{microseconds:,.0f}", f"{mib:.3f}")


def disturbed_worker(trouble, folder):
    model, (x, y), kept = worker_model(), (part[:640] for part in WORK.data()), []
    is_second, first_life = json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 1, not Path(folder, "died").exists()

    def disturb(batch, logs):
        if is_second and trouble == "a leak":
            kept.append(np.ones(10 << 20, "uint8"))
        if is_second and trouble == "SIGKILL" and first_life and model.optimizer.iterations.numpy() == 33:
            Path(folder, "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    trainer = safetrain.SafeTrainer(model, checkpoint_dir=folder, checkpoint_every=7)
    trainer.fit(x, y, epochs=4, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=disturb)], verbose=0)
    print(zlib.crc32(b"".join(weight.tobytes() for weight in model.get_weights())))


def restarts():
    heading("Two workers, each under `safetrain run --restarts 3`", "the second has", "checksums of the weights")
    for trouble in ("no trouble", "a leak", "SIGKILL"):
        with tempfile.TemporaryDirectory() as folder:
            run = ["-m", "safetrain", "run", "--memory-limit", "1100MiB", "--restarts", "3"]
            row(trouble, on_two_workers("disturbed_worker", trouble, folder, prefix=run))


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        globals()[sys.argv[1]](*sys.argv[2:])
    else:
        for part in sys.argv[1:] or ["devices", "workers", "restarts"]:
            {"devices": devices, "workers": workers, "restarts": restarts}[part]()
