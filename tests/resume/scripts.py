"""Whole scripts, composed by a seed from the idioms of public code. None of them imports safetrain.

A script prints its numbers on lines that begin with RESULT, and leaves its files in the folder that it prints as OUT.
In its source, `<<a|b>>` marks a knob: the script has `a`, and one with an edit that matters has `b`.
"""

import random
import re
import textwrap
from typing import NamedTuple

HELPER = '''
"""An installed helper."""

HISTORY = []


class Cooler:
    def __init__(self, factor):
        self.by, self.calls = factor, 0

    def __call__(self, epoch, rate):
        self.calls += 1
        return 0.03 * self.by**self.calls


def note(value):
    HISTORY.append(value)
'''

PRELUDE = """
import argparse, dataclasses, glob, json, os, pathlib, time
import keras, numpy as np, tensorflow as tf
import helpers

{seed}
OUT = {out}
os.makedirs(OUT, exist_ok=True)
print("OUT", OUT)
{config}
rng = np.random.RandomState(0)
x = rng.normal(size=(48, 4)).astype("float32")
y = (x[:, :1] - x[:, 1:2] + rng.normal(size=(48, 1))).astype("float32")
y[[5, 21, 37]] += <<0|1>>
kept = []


def result(*values):
    print("RESULT", *(np.asarray(each).tolist() for each in values))
"""

SEEDS = ["keras.utils.set_random_seed(<<1|2>>)", "keras.utils.set_random_seed(<<1|2>>)", "tf.random.set_seed(<<1|2>>)"]
OUTS = ['"out"', '"out"', 'f"runs/{time.time_ns()}"', 'os.path.abspath(f"run-{time.time():.6f}")']
FIELDS = 'rate=<<0.03|0.01>>, width=3, gain=1.5, decay=0.8, name=f"job-{time.time_ns()}", tags={"a", "b", "c"}'
CONFIGS = [
    f"config = argparse.Namespace({FIELDS})",
    f"class Config(dict):\n    __getattr__ = dict.__getitem__\nconfig = Config({FIELDS})",
    f"config = dataclasses.make_dataclass('Config', 'rate width gain decay name tags'.split())({FIELDS})",
]

MODELS = {
    "sequential": """
        def build(rate=config.rate):
            layers = [keras.layers.Dense(config.width, <<"tanh"|"relu">>), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input((4,)), *layers])
            model.compile(keras.optimizers.SGD(rate, momentum=<<0.5|0.9>>), <<"mse"|"mae">>)
            return model
        """,
    "dropout": """
        def build(rate=config.rate):
            inputs = keras.Input((4,))
            hidden = keras.layers.Dropout(<<0.2|0.4>>)(keras.layers.Dense(config.width)(inputs) * <<1.0|2.0>>)
            model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
            model.compile(keras.optimizers.RMSprop(rate), "mse")
            return model
        """,
    "subclass": """
        config.gain = <<1.5|2.5>>

        @keras.saving.register_keras_serializable()
        class Net(keras.Model):
            def __init__(self, **options):
                super().__init__(**options)
                self.config, self.head = config, keras.layers.Dense(1)

            def call(self, rows):
                return self.head(keras.ops.<<tanh|sin>>(rows) * config.gain)

        def build(rate=config.rate):
            model = Net()
            model(x[:1])
            model.compile(keras.optimizers.SGD(rate), "mse")
            return model
        """,
}

DATA = {
    "arrays": """
        def data(rows):
            return {"x": x[rows], "y": y[rows], "batch_size": <<8|4>>, "shuffle": SHUFFLE}
        """,
    "pipeline": """
        def data(rows):
            table = {"x": x[rows], "plain": y[rows], "double": 2 * y[rows]}
            pairs = tf.data.Dataset.from_tensor_slices(table).map(lambda row: (row["x"], row[<<"plain"|"double">>]))
            return {"x": pairs.shuffle(16, seed=3).batch(8).prefetch(1), "shuffle": False}
        """,
    "files": """
        def data(rows):
            path = os.path.join(OUT, f"rows-{rows[0]}-{rows[-1]}-{len(rows)}.txt")
            np.savetxt(path, np.c_[x[rows], y[rows]], fmt="%.4f")
            parse = lambda line: tf.split(tf.strings.to_number(tf.strings.split(line)) / <<1.0|2.0>>, [4, 1])
            shaped = lambda a, b: (tf.reshape(a, [4]), tf.reshape(b, [1]))
            return {"x": tf.data.TextLineDataset(path).map(parse).map(shaped).batch(8), "shuffle": False}
        """,
    "PyDataset": """
        class Pages(keras.utils.PyDataset):
            def __init__(self, rows):
                super().__init__()
                self.x, self.y, self.config, self.log = x[rows], y[rows], config, os.path.join(OUT, "pages.log")
                self.order, self.rng = np.arange(len(rows)), np.random.default_rng(1)

            def __len__(self):
                return len(self.x) // 8

            def __getitem__(self, index):
                rows = self.order[8 * index : 8 * index + 8]
                return self.x[rows] + <<0.1|0.3>> * self.rng.normal(size=(8, 4)).astype("float32"), self.y[rows]

            def on_epoch_end(self):
                self.rng.shuffle(self.order)

        def data(rows):
            return {"x": Pages(rows), "shuffle": SHUFFLE}
        """,
}

# Each is a part of `def callbacks(tag)`, which fills `listed` and `after`. The latter run once the fit has ended.
CALLBACKS = {
    "best weights": """
        best = os.path.join(OUT, "best.weights.h5")
        saver = keras.callbacks.ModelCheckpoint(best, save_best_only=True, save_weights_only=True, mode=<<"min"|"max">>)
        listed.append(saver)
        after.append(lambda model: model.load_weights(best))
        """,
    "a model each epoch": """
        listed.append(keras.callbacks.ModelCheckpoint(pathlib.Path(OUT) / (tag + "-{epoch:02d}.keras")))
        """,
    "own saver": """
        lowest = np.inf

        def keep(epoch, logs):
            nonlocal lowest
            if logs["val_loss"] * <<1|-1>> < lowest:
                lowest = logs["val_loss"] * 1
                np.save(f"{OUT}/kernel", saving.model.get_weights()[0])
                with open(f"{OUT}/best.json", "w") as file:
                    json.dump({"epoch": epoch, "loss": lowest}, file)

        listed.append(saving := keras.callbacks.LambdaCallback(on_epoch_end=keep))
        after.append(lambda model: result(np.load(f"{OUT}/kernel.npy"), json.load(open(f"{OUT}/best.json"))["epoch"]))
        """,
    "schedule": """
        config.decay = <<0.8|0.5>>
        schedule = lambda epoch, rate: rate if epoch < <<1|2>> else rate * config.decay
        listed.append(keras.callbacks.LearningRateScheduler(schedule))
        """,
    "plateau": """
        listed.append(keras.callbacks.ReduceLROnPlateau(factor=<<0.5|0.1>>, patience=1, min_delta=9))
        """,
    "early stop": """
        listed.append(keras.callbacks.EarlyStopping(patience=<<2|3>>, min_delta=9, restore_best_weights=True))
        """,
    "scores": """
        score = lambda epoch, logs: kept.append(logs[<<"loss"|"val_loss">>])
        listed.append(keras.callbacks.LambdaCallback(on_epoch_end=score))
        """,
    "setattr": """
        state = {"rate": 0.02}

        def cool():
            state["rate"] *= <<0.7|0.3>>
            return state["rate"]

        hook = lambda epoch, logs: setattr(cooling.model.optimizer, "learning_rate", cool())
        listed.append(cooling := keras.callbacks.LambdaCallback(on_epoch_end=hook))
        """,
    "wrapped": """
        class Later(keras.callbacks.Callback):
            def __init__(self, inner):
                super().__init__()
                self.inner, self.started, self.config = inner, time.time(), config

            def on_train_begin(self, logs=None):
                self.inner.set_model(self.model)
                self.inner.on_train_begin()

            def on_epoch_end(self, epoch, logs=None):
                print(f"{self.config.name}: {time.time() - self.started:.1f} s")
                if epoch >= 1:
                    self.inner.on_epoch_end(epoch, logs)

        listed.append(Later(keras.callbacks.ReduceLROnPlateau("loss", <<0.5|0.2>>, patience=1, min_delta=9)))
        """,
    "csv": """
        listed.append(keras.callbacks.CSVLogger(os.path.join(OUT, "log.csv")))
        after.append(lambda model: result(open(os.path.join(OUT, "log.csv")).read().split()))
        """,
    "installed": """
        listed.append(keras.callbacks.LearningRateScheduler(helpers.Cooler(<<0.9|0.6>>)))
        listed.append(keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: helpers.note(logs["loss"])))
        """,
    "average": """
        class Average(keras.callbacks.Callback):
            def on_train_begin(self, logs=None):
                self.seen = []

            def on_epoch_end(self, epoch, logs=None):
                self.seen.append(self.model.get_weights())

            def on_train_end(self, logs=None):
                self.model.set_weights([np.mean(each, 0) for each in zip(*self.seen[<<0|1>>:])])

        listed.append(Average())
        """,
}

TRAIN = """
def train(model, tag, rows=np.arange(32), held=np.arange(32, 48), epochs=4, also=(), **more):
    listed, after = callbacks(tag)
    more.update(data(rows), callbacks=[*listed, *also], validation_data=(x[held], y[held]))
    history = model.fit(epochs=epochs, verbose=0, **more)
    for each in after:
        each(model)
    result(history.epoch, history.history["loss"], history.history["val_loss"], model(x[:2]))
    return model
"""

BODIES = {
    "one fit": """
        train(build(), "only")
        """,
    "folds": """
        for fold in range(3):
            held = np.arange(48) % 3 == fold
            train(build(), f"fold{fold}", np.flatnonzero(~held), np.flatnonzero(held))
        """,
    "phases": """
        model = train(build(), "first")
        model.compile(keras.optimizers.SGD(<<0.01|0.002>>), "mse")
        train(model, "second", epochs=8, initial_epoch=4)
        """,
    "an epoch at a time": """
        model = build()
        for epoch in range(3):
            train(model, f"part{epoch}", epochs=2)
        """,
    "a sweep that skips what is done": """
        for rate in (0.03, 0.01):
            if not os.path.exists(done := f"done-{rate}.txt"):
                keras.utils.set_random_seed(7)
                history = build(rate).fit(**data(np.arange(32)), epochs=3, verbose=0).history
                pathlib.Path(done).write_text(str(history["loss"]))
            result(pathlib.Path(done).read_text())
        """,
    "its own reload": """
        saved = sorted(glob.glob("resume-*.keras"))
        model = keras.models.load_model(saved[-1]) if saved else build()
        saver = keras.callbacks.ModelCheckpoint("resume-{epoch}.keras")
        train(model, "only", epochs=5, initial_epoch=len(saved), also=[saver])
        """,
    "tuner": """
        import keras_tuner

        make = lambda hp: build(hp.Choice("rate", [config.rate, 1e-4]))
        tuner = keras_tuner.GridSearch(make, "val_loss", directory=OUT, project_name="tuning", overwrite=True)
        tuner.search(x[:32], y[:32], validation_data=(x[32:], y[32:]), epochs=3, verbose=0)
        result(tuner.get_best_models()[0](x[:2]), [trial.score for trial in tuner.oracle.get_best_trials(2)])
        """,
    "threads": """
        from concurrent.futures import ThreadPoolExecutor

        jobs = [(build(), data(np.arange(first, first + 32))) for first in (0, 8)]
        with ThreadPoolExecutor(2) as pool:
            histories = list(pool.map(lambda job: job[0].fit(**job[1], epochs=3, verbose=0).history, jobs))
        result([each["loss"] for each in histories], [model(x[:2]) for model, _ in jobs])
        """,
}
_KNOB = re.compile(r"<<(.*?)\|(.*?)>>")


class Script(NamedTuple):
    parts: tuple[str, ...]
    """The names of its idioms."""
    template: str

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        body, model, data = (rng.choice(sorted(each)) for each in (BODIES, MODELS, DATA))
        uses_callbacks = "train(" in BODIES[body]
        chosen = rng.sample(sorted(CALLBACKS), rng.choice([1, 2, 3]) * uses_callbacks)
        hooks = "".join(textwrap.indent(textwrap.dedent(CALLBACKS[name]), "    ") for name in chosen)
        pieces = [
            PRELUDE.format(seed=rng.choice(SEEDS), out=rng.choice(OUTS), config=rng.choice(CONFIGS)),
            f"SHUFFLE = {body != 'threads'}",  # threads would race for the seeds
            textwrap.dedent(MODELS[model]),
            textwrap.dedent(DATA[data]) * (body != "tuner"),
            f"def callbacks(tag):\n    listed, after = [], []\n{hooks}\n    return listed, after\n{TRAIN}"
            * uses_callbacks,
            textwrap.dedent(BODIES[body]),
            "result(kept, helpers.HISTORY)\n",
        ]
        return cls((body, model, data, *chosen), "\n".join(pieces))

    @property
    def knobs(self):
        return _KNOB.findall(self.template)

    def source(self, edited=None):
        """Return the script, with the knob of that number turned."""
        numbers = iter(range(len(self.knobs)))
        return _KNOB.sub(lambda knob: knob[2 if next(numbers) == edited else 1], self.template)

    def with_prints(self):
        """Return the script after edits that make no other run."""
        source = re.sub(
            r"( +)(def (?:on_epoch_end|call|__getitem__|keep)\(.*:\n)", r'\1\2\1    print("here")\n', self.source()
        )
        return "# A comment, which moves every line.\n" + source
