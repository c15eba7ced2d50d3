"""Does a disturbed run end with exactly the weights and History of an undisturbed one?

python benchmarks/resume.py restarts     two jobs that leak 3 GiB, under a 1500 MiB limit
python benchmarks/resume.py kills        50 SIGKILLs at seeded moments, five to a run, every third in mid-write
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


def train_gan(directory, callbacks=(), **options):
    keras.utils.set_random_seed(0)
    generator, train_step = gan.build()
    trainer = safetrain.SafeTrainer(train_step=train_step, checkpoint_dir=directory, **options)
    rows, epochs = 32 * survive_a_leak.STEPS, survive_a_leak.EPOCHS
    history = trainer.fit(*gan.data(rows), epochs=epochs, callbacks=list(callbacks), verbose=2)
    return generator.get_weights(), history.history


JOBS = {"compiled": survive_a_leak.train, "GAN": train_gan}


def identical(first, second):
    return first[1] == second[1] and all(tf.nest.map_structure(np.array_equal, first[0], second[0]))


def restarts():
    harness.heading("Leaking 3 GiB under --memory-limit 1500MiB --restarts 9", "job", "restarts", "bit-identical")
    for name, job in JOBS.items():
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "safetrain", "run", "--memory-limit", "1500MiB", "--restarts", "9"]
            ran = subprocess.run([*command, __file__, "leak", name, folder], capture_output=True, text=True, check=True)
            result = pickle.loads(Path(folder, "result").read_bytes())
        harness.row(name, ran.stderr.count("safetrain: resuming"), identical(result, harness.fresh(job, None)))


def leak(name, folder):
    Path(folder, "result").write_bytes(pickle.dumps(JOBS[name](folder, [survive_a_leak.Leak(3072)])))


def victim(name, folder, jit, training):
    started = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: training.set())
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        JOBS[name](folder, [started], checkpoint_every=5, jit=jit)


def finish(name, folder, jit):
    with contextlib.redirect_stderr(io.StringIO()):
        return JOBS[name](folder, jit=jit)


def kills(runs=10, kills_a_run=5):
    context, moments = multiprocessing.get_context("forkserver"), random.Random(0)
    kinds = [("compiled", False), ("GAN", False), ("compiled", True)]
    expected = {kind: harness.fresh(finish, kind[0], None, kind[1]) for kind in kinds}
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


if __name__ == "__main__":
    {"restarts": restarts, "kills": kills, "leak": leak}[sys.argv[1]](*sys.argv[2:])
