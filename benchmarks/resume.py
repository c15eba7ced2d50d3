"""Does a disturbed run end with exactly the weights and History of an undisturbed one?

python benchmarks/resume.py restarts     two jobs that leak 3 GiB, under a 1500 MiB limit
python benchmarks/resume.py kills        200 SIGKILLs at seeded moments, five to a run, every third in mid-write
python benchmarks/resume.py programs     500 composed programs, each stopped at a random step
python benchmarks/resume.py position     the time to resume an endless shuffle at step 10,000 and at step 100,000
"""

import contextlib
import io
import multiprocessing
import pickle
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import keras
import numpy as np
import tensorflow as tf

import safetrain
from examples import survive_a_leak
from examples.ports import gan
from tests.resume import programs


def train_gan(directory, callbacks=(), **options):
    keras.utils.set_random_seed(0)
    generator, train_step = gan.build()
    trainer = safetrain.SafeTrainer(train_step=train_step, checkpoint_dir=directory, **options)
    rows, epochs = 32 * survive_a_leak.STEPS, survive_a_leak.EPOCHS
    history = trainer.fit(*gan.data(rows), epochs=epochs, callbacks=list(callbacks), verbose=2)
    return generator.get_weights(), history.history


def train_on_images(directory, callbacks=(), **options):
    keras.utils.set_random_seed(0)
    images = np.random.default_rng(0).integers(256, size=(160, 16, 16, 3), dtype="uint8")
    augment = keras.Sequential([keras.layers.RandomFlip(), keras.layers.RandomRotation(0.1)])
    batches = (
        tf.data.Dataset.from_tensor_slices(([tf.io.encode_png(each) for each in images], images[:, 0, 0, 0] % 2))
        .shuffle(160)
        .map(lambda png, label: (tf.ensure_shape(tf.io.decode_png(png), (16, 16, 3)), label), tf.data.AUTOTUNE)
        .batch(8)
        .map(lambda x, y: (augment(x, training=True), y))
        .prefetch(tf.data.AUTOTUNE)
    )
    layers = keras.layers
    stack = [layers.Rescaling(1 / 255), layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Flatten()]
    model = keras.Sequential([keras.Input((16, 16, 3)), *stack, layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy")
    trainer = safetrain.SafeTrainer(model, checkpoint_dir=directory, **options)
    history = trainer.fit(batches, epochs=16, shuffle=False, callbacks=list(callbacks), verbose=2)
    return model.get_weights(), history.history


JOBS = {"compiled": survive_a_leak.train, "GAN": train_gan, "images": train_on_images}


def identical(first, second):
    return first[1] == second[1] and all(tf.nest.map_structure(np.array_equal, first[0], second[0]))


def restarts():
    harness.heading("Leaking 3 GiB under --memory-limit 1500MiB --restarts 9", "job", "restarts", "bit-identical")
    for name in ("compiled", "GAN"):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "safetrain", "run", "--memory-limit", "1500MiB", "--restarts", "9"]
            ran = subprocess.run([*command, __file__, "leak", name, folder], capture_output=True, text=True, check=True)
            result = pickle.loads(Path(folder, "result").read_bytes())
        harness.row(name, ran.stderr.count("safetrain: resuming"), identical(result, harness.fresh(JOBS[name], None)))


def leak(name, folder):
    Path(folder, "result").write_bytes(pickle.dumps(JOBS[name](folder, [survive_a_leak.Leak(3072)])))


def victim(name, folder, jit, training):
    started = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: training.set())
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        JOBS[name](folder, [started], checkpoint_every=5, jit=jit)


def finish(name, folder, jit):
    with contextlib.redirect_stderr(io.StringIO()):
        return JOBS[name](folder, jit=jit)


KINDS = [("compiled", False), ("images", False), ("GAN", False), ("images", False), ("compiled", True)]


def kills(runs=40, kills_a_run=5, kinds=KINDS):
    context, moments = multiprocessing.get_context("forkserver"), random.Random(0)
    expected = {kind: harness.fresh(finish, kind[0], None, kind[1]) for kind in set(kinds)}
    exact = mid_write = 0
    for run in range(runs):
        name, jit = kind = kinds[run % len(kinds)]
        with tempfile.TemporaryDirectory() as folder:
            unfinished, landed = Path(folder, "safetrain-fit1-unfinished"), 0
            for kill in range(kills_a_run):
                unfinished.unlink(missing_ok=True)
                process = context.Process(target=victim, args=(name, folder, jit, training := context.Event()))
                process.start()
                training.wait(120)
                time.sleep(moments.uniform(0, 0.1))
                while (run * kills_a_run + kill) % 3 == 0 and process.is_alive() and not unfinished.exists():
                    time.sleep(0.0002)
                process.kill()
                process.join()
                landed += process.exitcode == -9
                mid_write += unfinished.exists()
            exact += landed * identical(harness.fresh(finish, name, folder, jit), expected[kind])
    print(f"{exact} of {runs * kills_a_run} kills were resumed bit-identically; {mid_write} came in mid-write.")


def trials(seeds):
    with contextlib.redirect_stderr(io.StringIO()):
        return [programs.trial(seed) for seed in seeds]


def composed(count=500):
    outcomes = [each for first in range(0, count, 20) for each in harness.fresh(trials, range(first, first + 20))]
    harness.heading(f"{count} composed programs", "kind", "programs", "bit-identical", "warned of", "neither")
    for name, by_construction in {"exact by construction": True, "the others": False}.items():
        kind = [each for each in outcomes if each.program.is_exact_by_construction == by_construction]
        silent = [each for each in kind if not (each.is_exact or each.warnings)]
        counts = sum(each.is_exact for each in kind), sum(bool(each.warnings) for each in kind), len(silent)
        harness.row(name, len(kind), *counts)
    for seed, each in enumerate(outcomes):
        if not (each.is_exact or each.warnings):
            print(f"Seed {seed} was neither: {each.program}")


def endless(folder, steps):
    """Return the seconds from the call of `fit` to the end of its step number `steps`."""
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(5000, 8)).astype("float32")
    batches = tf.data.Dataset.from_tensor_slices((x, x[:, 0])).shuffle(1000).repeat().batch(32)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    trainer, started = safetrain.SafeTrainer(model, checkpoint_dir=folder, jit=False), time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        trainer.fit(batches, steps_per_epoch=1000, epochs=steps // 1000, shuffle=False, verbose=0)
    return time.perf_counter() - started


def position():
    harness.heading("Resuming shuffle(1000).repeat(), and training 1,000 steps", "at step", "seconds")
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for steps in (10_000, 100_000):
            harness.fresh(endless, folder, steps)
            seconds[steps] = [harness.fresh(endless, folder, steps + more) for more in (1000, 2000, 3000)]
            harness.row(f"{steps:,}", harness.spread(seconds[steps], 2))
    print(f"The later takes {harness.ratio(seconds[100_000], seconds[10_000]):.2f} times as long.")


if __name__ == "__main__":
    commands = {"restarts": restarts, "kills": kills, "programs": composed, "position": position, "leak": leak}
    commands[sys.argv[1]](*sys.argv[2:])
