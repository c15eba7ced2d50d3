"""Seeded programs made of a source, an augmentation, callbacks and phases, to be stopped anywhere and resumed."""

import itertools
import os
import random
import signal
import tempfile
import warnings
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

import safetrain
from safetrain._private import models
from safetrain.errors import SafeTrainWarning

ROWS, BATCH, STEPS, EPOCHS = 48, 8, 6, 3
X = np.random.default_rng(0).normal(size=(ROWS, 4, 2, 1)).astype("float32")
Y = X[:, 0, 0]


class Pages(keras.utils.PyDataset):
    def __init__(self, augment, shuffles, **options):
        super().__init__(**options)
        self.augment, self.shuffles, self.order = augment, shuffles, np.arange(ROWS)

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        rows = self.order[index * BATCH : (index + 1) * BATCH]
        return self.augment(X[rows]).astype("float32"), Y[rows]

    def on_epoch_end(self):
        if self.shuffles:
            np.random.shuffle(self.order)


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def generator(augment):
    for start in itertools.cycle(range(0, ROWS, BATCH)):
        yield augment(X[start : start + BATCH]).astype("float32"), Y[start : start + BATCH]


# Each gives the data and its `steps_per_epoch`.
PIPELINES = {
    "batches": lambda: (rows().batch(BATCH), None),
    "shuffle": lambda: (rows().shuffle(20).batch(BATCH), None),
    "shuffle, repeat": lambda: (rows().shuffle(20).repeat().batch(BATCH), STEPS),
    "cache, shuffle": lambda: (rows().cache().shuffle(20).batch(BATCH), None),
    "shuffle, repeat twice": lambda: (rows().take(ROWS // 2).shuffle(20).repeat(2).batch(BATCH), None),
    "safe_dataset": lambda: (safetrain.safe_dataset(X, Y, batch_size=BATCH, shuffle=True), None),
}
PYTHON_SOURCES = {
    "PyDataset": lambda augment: (Pages(augment, shuffles=False), None),
    "PyDataset that shuffles": lambda augment: (Pages(augment, shuffles=True), None),
    "PyDataset in threads": lambda augment: (Pages(augment, shuffles=False, workers=2), None),
    "generator": lambda augment: (generator(augment), STEPS),
}
SOURCES = ["arrays", *PIPELINES, *PYTHON_SOURCES]
AUGMENTATIONS = ["none", "layer or np.random", "own generator", "stateful op or random", "parallel layer"]


def augmented_pipeline(dataset, name):
    flip, rng = keras.layers.RandomFlip(), tf.random.Generator.from_seed(1)
    functions = {
        "layer or np.random": lambda x, y: (flip(x, training=True), y),
        "own generator": lambda x, y: (x + 0.1 * rng.normal(tf.shape(x)), y),
        "stateful op or random": lambda x, y: (x + 0.1 * tf.random.normal(tf.shape(x)), y),
        "parallel layer": lambda x, y: (flip(x, training=True), y),
    }
    if name != "none":
        dataset = dataset.map(functions[name], num_parallel_calls=2 if name == "parallel layer" else None)
    return dataset.prefetch(2)


def python_augmentation(name):
    rng = np.random.default_rng(1)
    return {
        "none": lambda x: x,
        "own generator": lambda x: x + 0.1 * rng.normal(size=x.shape),
        "stateful op or random": lambda x: x * random.uniform(0.5, 1.5),
    }.get(name, lambda x: x + 0.1 * np.random.normal(size=x.shape))


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.beta = 0.0
        self.base, self.drop, self.head = (
            keras.layers.Dense(4, "tanh"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(1),
        )

    def call(self, x, training=False):
        hidden = self.base(keras.ops.reshape(x, (-1, 8)))
        self.add_loss(self.beta * keras.ops.mean(hidden**2))
        return self.head(self.drop(hidden, training=training))


class WarmUp(keras.callbacks.Callback):
    steps = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.steps += 1
        self.model.optimizer.learning_rate = 0.02 * min(1, self.steps / 10)


class Jitter(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.optimizer.learning_rate = 0.01 * np.random.uniform(0.5, 1.5)


class Average(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.seen = []

    def on_epoch_end(self, epoch, logs=None):
        self.seen.append(self.model.head.get_weights())
        self.model.head.set_weights([np.mean(each, axis=0) for each in zip(*self.seen)])


class Anneal(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.model.beta += 0.125
        self.model.make_train_function(force=True)


class Unfreeze(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if not self.model.base.trainable:
            self.model.base.trainable = True
            self.model.compile(keras.optimizers.RMSprop(0.003), "mse")
            self.model.make_train_function(force=True)


class Cycle(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.rates = itertools.cycle([0.01, 0.02, 0.005, 0.015, 0.03])

    def on_epoch_begin(self, epoch, logs=None):
        self.model.optimizer.learning_rate = next(self.rates)


def decay_in_a_closure():
    calls = 0

    def schedule(epoch, rate):
        nonlocal calls
        calls += 1
        return 0.02 / calls

    return keras.callbacks.LearningRateScheduler(schedule)


CALLBACKS = {
    "warm-up": WarmUp,
    "jitter": Jitter,
    "average": Average,
    "anneal": Anneal,
    "unfreeze": Unfreeze,
    "cycle": Cycle,
    "closure": decay_in_a_closure,
    "plateau": lambda: keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9),
}


class Program(NamedTuple):
    source: str
    augmentation: str
    callbacks: tuple[str, ...]
    phases: int
    validates: bool
    every: int | str

    @classmethod
    def draw(cls, rng):
        callbacks = tuple(rng.sample(sorted(CALLBACKS), rng.choice([0, 1, 1, 2])))
        augmentation = rng.choices(AUGMENTATIONS, [2, 3, 2, 1, 1])[0]
        return cls(
            rng.choice(SOURCES),
            augmentation,
            callbacks,
            rng.choice([1, 2]),
            rng.random() < 0.5,
            rng.choice(["epoch", 4]),
        )

    @property
    def is_exact_by_construction(self):
        if "cycle" in self.callbacks or self.source == "generator":
            return False
        if self.source in PIPELINES:
            goes_on_midway = self.phases == 2 and self.source == "shuffle, repeat"
            return self.augmentation not in ("stateful op or random", "parallel layer") and not goes_on_midway
        return self.source != "PyDataset in threads" or self.augmentation == "none"

    def run(self, directory, extra=()):
        """Return the weights and the Histories."""
        keras.utils.set_random_seed(0)
        models.global_seed_generator().state.assign([1, 0])
        data, steps = self._data()
        model = Net()
        if self.validates:  # any half will do: some models are built beforehand, and some by their first step
            model(X[:1])
        model.base.trainable = "unfreeze" not in self.callbacks
        model.compile(keras.optimizers.Adam(0.01), "mse")
        trainer = safetrain.SafeTrainer(model, checkpoint_dir=directory, checkpoint_every=self.every)
        callbacks, histories = [CALLBACKS[name]() for name in self.callbacks], []
        for phase in range(self.phases):
            if phase:
                model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse")
            history = trainer.fit(
                **data,
                epochs=EPOCHS,
                steps_per_epoch=steps,
                shuffle=self.source == "arrays" or self.source.startswith("PyDataset"),
                validation_data=(X[:16], Y[:16]) if self.validates else None,
                validation_batch_size=BATCH,
                callbacks=[*callbacks, *extra],
                verbose=0,
            )
            histories.append(history.history)
        return [weight.tolist() for weight in model.get_weights()], histories

    def _data(self):
        if self.source == "arrays":
            return {"x": X, "y": Y, "batch_size": BATCH}, None
        if self.source in PIPELINES:
            dataset, steps = PIPELINES[self.source]()
            return {"x": augmented_pipeline(dataset, self.augmentation)}, steps
        data, steps = PYTHON_SOURCES[self.source](python_augmentation(self.augmentation))
        return {"x": data}, steps


class Killed(BaseException):
    """Stands for SIGKILL: after either, the last checkpoint stands."""


def stopper(hook, call, by_signal):
    calls = itertools.count(1)

    def stop(*_, **__):
        if next(calls) == call:
            if not by_signal:
                raise Killed
            os.kill(os.getpid(), signal.SIGTERM)

    return keras.callbacks.LambdaCallback(**{hook: stop})


class Outcome(NamedTuple):
    program: Program
    is_exact: bool
    warnings: list[str]


def trial(seed, program=None):
    """Run a program undisturbed; then stop it at a random point, and resume it."""
    rng = random.Random(seed)
    program = program or Program.draw(rng)
    hook = rng.choice(["on_train_batch_end"] * 4 + ["on_test_batch_end"] * program.validates)
    calls = program.phases * EPOCHS * (STEPS if hook == "on_train_batch_end" else 2)
    stop = stopper(hook, rng.randint(1, calls - 1), by_signal=rng.random() < 0.5)
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as stopped:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            expected = program.run(whole)
        try:
            with warnings.catch_warnings(record=True) as later:
                warnings.simplefilter("always")
                try:
                    program.run(stopped, [stop])
                except (Killed, SystemExit):
                    result = program.run(stopped)
                else:
                    raise AssertionError("It was never stopped.")
        except Exception as error:
            raise AssertionError(f"Seed {seed}: {program}") from error
    said = [str(each.message) for each in caught if each.category is SafeTrainWarning]
    # What only a resumed run says comes too late to count as a warning, but a healthy program mustn't hear it either.
    late = [str(each.message) for each in later if each.category is SafeTrainWarning]
    return Outcome(program, result == expected, said or (late if result == expected else []))
