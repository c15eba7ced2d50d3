"""Does a disturbed run end with exactly the weights and History of an undisturbed one?

python benchmarks/resume.py restarts     two jobs that leak 3 GiB, under a 1500 MiB limit
python benchmarks/resume.py kills        200 SIGKILLs at seeded moments, five to a run, every third in mid-write
python benchmarks/resume.py programs     500 composed programs, each stopped at a random step
python benchmarks/resume.py position     the time to resume an endless shuffle at step 10,000 and at step 100,000
python benchmarks/resume.py scripts      200 whole scripts, killed, restarted and edited; or those from FIRST to STOP
python benchmarks/resume.py loop         20 SIGKILLs of an eager tape loop with `Checkpoint.range`
python benchmarks/resume.py costs        the time to compare 2 GiB, and the size of a second LoRA checkpoint
"""

import collections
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
import psutil
import tensorflow as tf

import safetrain
from examples import survive_a_leak
from examples.ports import gan
from safetrain.data.table import Table
from tests.resume import programs, restarting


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


def scripts(first=0, stop=200):
    restarts, edits = collections.Counter(), collections.Counter()
    with restarting.servers() as servers:
        for seed in range(int(first), int(stop)):
            outcome = restarting.trial(seed, *servers)
            restarts[outcome.restart] += 1
            edits[outcome.edit] += 1
            if outcome.restart != "same" or outcome.edit == "wrong":
                print(f"Seed {seed}: {outcome.restart}, and {outcome.edit} once edited: {', '.join(outcome.parts)}")
    print(f"Restarted: {dict(restarts)}. Edited: {dict(edits)}.")


NUMPY_LOOP = """
import hashlib, numpy as np, tensorflow as tf, safetrain

class Network(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = [tf.keras.layers.Dense(32, "relu") for _ in range(10)]
        self.logits = tf.keras.layers.Dense(2)

    def call(self, x):
        for layer in self.hidden:
            x = layer(x)
        return self.logits(x)

x = np.random.normal(size=(3 * 8192, 500))
y = np.eye(2, dtype="float32")[(x[:, 0] > 0).astype(int)]
model, optimizer = Network(), tf.keras.optimizers.Adam(0.01)
for epoch in safetrain.Checkpoint(track=[model, optimizer]).range(10):
    print("epoch", epoch, flush=True)
    for start in range(0, len(x), 8192):
        with tf.GradientTape() as tape:
            logits = model(x[start : start + 8192])
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y[start : start + 8192], logits))
        variables = tape.watched_variables()
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
print("weights", hashlib.sha256(b"".join(map(np.ndarray.tobytes, model.get_weights()))).hexdigest())
"""


def own_loop(kills=20):
    def start(directory):
        Path(folder, directory).mkdir(exist_ok=True)
        Path(folder, directory, "safetrain-seed.json").write_text('{"format": 1, "seed": 0}')
        command = [sys.executable, "-m", "safetrain", "run", "--patch", "--checkpoint-dir", directory, "loop.py"]
        return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    moments, exact, resumed = random.Random(0), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "loop.py").write_text(NUMPY_LOOP)
        expected = start("calm").communicate()[0].split()[-1]
        for kill in range(int(kills)):
            victim, epoch = start(str(kill)), moments.randint(1, 6)
            next(line for line in victim.stdout if line == f"epoch {epoch}\n")
            time.sleep(moments.uniform(0, 0.2))
            psutil.Process(victim.pid).children()[0].kill()
            victim.communicate()
            printed, said = start(str(kill)).communicate()
            exact += victim.returncode == 128 + 9 and printed.split()[-1] == expected
            resumed += "resuming after round" in said
            print(f"Kill {kill + 1}, in or after epoch {epoch}: {exact} exact so far.", flush=True)
    print(f"{exact} of {kills} kills ended with the undisturbed run's weights; {resumed} resumed in mid-run.")


def costs():
    x = np.random.default_rng(0).random((1 << 19, 1024), "float32")
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        Table.of(x).checksums()
        seconds.append(time.perf_counter() - started)
    print(f"Comparing {x.nbytes / 2**30:.0f} GiB takes {harness.spread(seconds, 2)} s.")
    sizes = []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        for epochs in (1, 2):
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((1024,)), *(keras.layers.Dense(1024) for _ in range(24))])
            for layer in model.layers:
                layer.enable_lora(8)
            model.compile("adam", "mse")
            safetrain.SafeTrainer(model, checkpoint_dir=folder).fit(x[:32], x[:32], epochs=epochs, verbose=0)
            sizes.append(sum(path.stat().st_size for path in Path(folder).rglob("*")) / 2**20)
    print(f"A LoRA fit's first checkpoint takes {sizes[0]:.1f} MiB, and its second adds {sizes[1] - sizes[0]:.1f}.")


if __name__ == "__main__":
    commands = {"restarts": restarts, "kills": kills, "programs": composed, "position": position, "leak": leak}
    commands |= {"scripts": scripts, "loop": own_loop, "costs": costs}
    commands[sys.argv[1]](*sys.argv[2:])
