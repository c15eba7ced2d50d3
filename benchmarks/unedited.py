"""Unedited programs under `patch()`, beside plain Python.

python benchmarks/unedited.py tutorials    twelve programs: the largest difference in a result, and the speed
python benchmarks/unedited.py tuner        a stock KerasTuner search of 30 trials; `tuner memory` for the heap it keeps
python benchmarks/unedited.py leak         two models, two phases each and a 2 GiB leak, under a limit and SIGKILL
"""

import gc
import os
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
from tests.libraries import tutorials

SCALE = 25

LEAKING_SCRIPT = """
import hashlib, os, sys
import keras, numpy as np

kept, mib_a_step, steps_to_live = [], float(sys.argv[1]), [int(sys.argv[2])]

def leak(batch, logs):
    kept.append(np.ones(int(mib_a_step * 2**20), "uint8"))
    steps_to_live[0] -= 1
    if not steps_to_live[0]:
        os.kill(os.getpid(), 9)

keras.utils.set_random_seed(0)
x, results = np.random.normal(size=(1024, 8)), []
for width in (16, 32):
    model = keras.Sequential([keras.layers.Dense(width, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
    for optimizer in ("adam", "sgd"):
        model.compile(optimizer, "mse")
        leaking = keras.callbacks.LambdaCallback(on_train_batch_end=leak)
        results.append(model.fit(x, x[:, 0], epochs=4, callbacks=[leaking], verbose=0).history)
    results += [[weight.tolist() for weight in model.get_weights()], model.evaluate(x, x[:, 0], verbose=0)]
print(hashlib.sha256(repr(results).encode()).hexdigest())
"""


def timed(program, patched, *args):
    keras.utils.set_random_seed(0)
    started = time.perf_counter()
    if patched:
        safetrain.patch()
    result = program(*args)
    return time.perf_counter() - started, np.concatenate([np.ravel(each) for each in tf.nest.flatten(result)])


def beside_plain(name, program, *args, rounds=1):
    ways = {patched: (timed, program, patched, *args) for patched in (True, False)}
    results = [harness.one_round(ways, number) for number in range(rounds)]
    ours, theirs = ([each[patched][0] for each in results] for patched in ways)
    gap = np.abs(results[0][True][1] - results[0][False][1]).max()
    harness.row(
        name, harness.spread(ours), harness.spread(theirs), f"**{harness.ratio(theirs, ours):.1f}×**", f"{gap:.0e}"
    )


def twelve(*names):
    harness.heading("Seconds", "program", "patched", "plain", "speed", "largest difference")
    for program in tutorials.PROGRAMS:
        if not names or program.__name__ in names:
            beside_plain(program.__name__.replace("_", " "), program, SCALE)


class Heap(keras.callbacks.Callback):
    readings = []  # noqa: RUF012  the tuner copies its callbacks for each trial

    def on_train_begin(self, logs=None):
        gc.collect()
        self.readings.append(harness.heap_mib())


def kept_a_trial(patched):
    timed(tutorials.tuner, patched, SCALE, 30, [Heap()])
    return harness.slope(Heap.readings[18:])


def tuner(what="speed"):
    if what == "speed":
        harness.heading("Seconds", "program", "patched", "plain", "speed", "largest difference")
        beside_plain("30 trials", tutorials.tuner, 4 * SCALE, 30)
    else:
        print(f"Over the last 12 trials, a patched search keeps {harness.fresh(kept_a_trial, True):.3f} MiB a trial.")


def leak():
    def run(directory, mib_a_step, steps_to_live, *options):
        command = [sys.executable, "-m", "safetrain", "run", "--checkpoint-dir", directory, *options, "train.py"]
        return subprocess.run([*command, str(mib_a_step), str(steps_to_live)], capture_output=True, text=True)

    page = Path("unedited.html").absolute()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("train.py").write_text(LEAKING_SCRIPT)
        calm = run("calm", 0, -1).stdout
        leaky = run("leaky", 4, -1, "--memory-limit", "1200MiB", "--restarts", "9", "--report", str(page))
        killed = [run("killed", 0, steps) for steps in (200, 200, -1)]
    print(f"Leaking: {leaky.stderr.count('safetrain: restart')} restarts, bit-identical: {leaky.stdout == calm != ''}.")
    print(
        f"Killed: exit codes {[each.returncode for each in killed]}, bit-identical: {killed[-1].stdout == calm != ''}."
    )
    print(f"The first has its page in {page}.")


if __name__ == "__main__":
    {"tutorials": twelve, "tuner": tuner, "leak": leak}[sys.argv[1]](*sys.argv[2:])
