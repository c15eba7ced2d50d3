"""What changes while a fit trains is saved, or a warning says that it can't be."""

import collections
import dataclasses
import os
import random
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

from safetrain import MemoryLimitError, SafeTrainer, memory_usage
from safetrain._private import datasets, models
from safetrain.data import iterator_states
from safetrain.errors import SafeTrainWarning
from safetrain.resume import replay
from tests.resume import programs
from tests.resume.programs import Killed, Program, stopper
from tests.zoo import Recorder, assert_identical, data, linear, numbered, reseed

X, Y = (each.astype("float32") for each in data(16))


@pytest.mark.parametrize(
    "program",
    [
        Program("shuffle", "layer or np.random", ("warm-up",), 2, True, 4),
        Program("shuffle, repeat", "own generator", ("unfreeze", "anneal"), 1, False, 4),
        Program("shuffle, repeat twice", "layer or np.random", ("closure",), 2, False, "epoch"),
        Program("PyDataset that shuffles", "layer or np.random", ("jitter", "average"), 1, True, 4),
        Program("PyDataset", "own generator", (), 1, False, 4),
        *[None] * 3,
    ],
    ids=lambda program: program.source if program else "drawn",
)
@pytest.mark.slow
def test_a_composed_program_resumes_exactly_or_was_warned_of(program, request):
    outcome = programs.trial(request.node.callspec.indices["program"], program)
    assert outcome.is_exact or outcome.warnings
    assert not outcome.program.is_exact_by_construction or (outcome.is_exact and not outcome.warnings)


def whole_and_resumed(job, stop=("on_train_batch_end", 7), by_signal=True):
    """Return the results of `job(directory, callbacks)`: undisturbed, and stopped once."""
    reseed()
    expected = job("whole", [])
    reseed()
    with pytest.raises((Killed, SystemExit)):
        job("stopped", [stopper(*stop, by_signal=by_signal)])
    reseed()
    return expected, job("stopped", [])


def fit_linear(directory, listed, x=X, **more):
    trainer = SafeTrainer(model := linear(), checkpoint_dir=directory)
    trainer.fit(x, Y if x is X else None, 4, 3, 0, listed, shuffle=False, **more)
    return model.get_weights()


@dataclasses.dataclass
class Tally:
    count: int = 0


class Hoarder(callbacks.Callback):
    def __init__(self, shared):
        super().__init__()
        self.shared, self.tally, self.rng = shared, Tally(), random.Random(0)
        self.by_name, self.recent = collections.defaultdict(list), collections.deque(maxlen=2)
        self.total, self.shadow = tf.Variable(0.0), keras.models.clone_model(linear())

    def on_train_batch_end(self, batch, logs=None):
        self.tally.count += 1
        self.shared.append(self.rng.random())
        self.by_name["loss"].append(np.float32(logs["loss"]))
        self.recent.append(batch)
        self.latest = tf.constant(logs["loss"])
        self.total.assign_add(self.latest)
        self.shadow.set_weights([a + b for a, b in zip(self.shadow.get_weights(), self.model.get_weights())])


def test_a_callbacks_attributes_of_every_plain_kind_come_back_in_place():
    def job(directory, extra):
        fit_linear(directory, [hoarder := Hoarder(shared := []), *extra])
        kept = [hoarder.tally.count, dict(hoarder.by_name), list(hoarder.recent), hoarder.latest, hoarder.total]
        return [shared, *kept, hoarder.shadow.get_weights()]

    assert_identical(*whole_and_resumed(job))


def test_a_file_that_a_callback_opens_in_its_first_step_goes_on():
    class Log(callbacks.Callback):
        steps = 0

        def on_train_batch_end(self, batch, logs=None):
            if not self.steps:
                self.file = open("steps.txt", "w")  # noqa: SIM115
            self.steps += 1
            self.file.write(f"{self.steps} ")

        def on_train_end(self, logs=None):
            self.file.close()

    def job(directory, extra):
        return fit_linear(directory, [Log(), *extra]), Path("steps.txt").read_text()

    assert_identical(*whole_and_resumed(job))


def test_a_leak_in_a_callback_is_named_and_not_brought_back(monkeypatch):
    monkeypatch.setattr("safetrain.resume.python_state._ROOM", 2 << 20)

    def job(directory, extra):
        kept = []
        leak = callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: kept.append(np.ones(1 << 20, "uint8")))
        return fit_linear(directory, [leak, *extra]), len(kept)

    with pytest.warns(SafeTrainWarning, match=r"`LambdaCallback\.on_train_batch_end\.kept` changes.*too large"):
        whole, resumed = whole_and_resumed(job)
    assert_identical(resumed, (whole[0], 5))


def test_a_number_that_a_callback_anneals_for_a_step_function():
    def job(directory, extra):
        weight, settings, calls = tf.Variable(0.0), {"beta": 0.0}, 0

        def anneal(epoch, logs):
            nonlocal calls
            calls += 1
            settings["beta"] = 0.5 * calls

        def train_step(x):
            weight.assign_add(settings["beta"] * tf.reduce_sum(x))

        listed = [callbacks.LambdaCallback(on_epoch_begin=anneal), *extra]
        SafeTrainer(train_step=train_step, checkpoint_dir=directory).fit(X, None, 4, 3, 0, listed)
        return weight.numpy()

    assert_identical(*whole_and_resumed(job))


def test_a_number_that_the_trace_never_saw_stays_unseen():
    def job(directory, extra):
        (model := programs.Net()).compile("sgd", "mse")
        anneal = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: setattr(model, "beta", 1.0 + epoch))
        trainer = SafeTrainer(model, checkpoint_dir=directory)
        history = trainer.fit(programs.X, programs.Y, 12, 3, 0, [anneal, *extra], validation_split=0.25)
        return model.get_weights(), history.history, model.beta

    assert_identical(*whole_and_resumed(job))


def test_an_eager_step_resumes_its_generators_and_counters():
    def job(directory, extra):
        rng, state = np.random.default_rng(0), {"calls": 0}

        def train_step():
            state["calls"] += 1
            return state["calls"] * rng.random() + np.random.random() + random.random() + tf.random.normal(())

        assert models.eager_seeds()
        trainer = SafeTrainer(train_step=train_step, run_eagerly=True, checkpoint_dir=directory)
        return trainer.fit(steps_per_epoch=4, epochs=3, callbacks=extra, verbose=0).history

    assert_identical(*whole_and_resumed(job))


def pinball(y, predicted):
    return keras.ops.abs(y - predicted)


@pytest.mark.parametrize("held", [False, True])
def test_a_callback_that_compiles_with_a_loss_or_an_optimizer_of_its_own(held):
    class Switch(callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.later = keras.optimizers.Adam(0.1)

        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                self.model.compile(
                    self.later if held else "adagrad", pinball, metrics=[keras.metrics.MeanSquaredError()]
                )
                assert models.compile_arguments(self.model)["loss"] is pinball
            if epoch == 2:
                self.later.learning_rate = 0.01

    assert_identical(*whole_and_resumed(lambda directory, extra: fit_linear(directory, [Switch(), *extra])))


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


@pytest.mark.parametrize("stop", [("on_train_batch_end", 5), ("on_test_batch_end", 3)], ids=str)
def test_training_and_validation_may_take_turns_at_one_shuffle(stop):
    def job(directory, extra):
        shuffled = rows().shuffle(16, seed=1)
        return fit_linear(directory, extra, shuffled.take(12).batch(4), validation_data=shuffled.skip(12).batch(2))

    assert_identical(*whole_and_resumed(job, stop))


def test_a_variable_that_a_callback_sets_for_the_pipeline():
    def job(directory, extra):
        scale = tf.Variable(1.0)
        grow = callbacks.LambdaCallback(on_epoch_end=lambda *_: scale.assign_add(0.5))
        return fit_linear(directory, [grow, *extra], rows().batch(4).map(lambda x, y: (x * scale, y)))

    assert_identical(*whole_and_resumed(job))


def a_callback_reads_the_shuffle():
    batches = rows().shuffle(16, seed=1).batch(4)
    return {"x": batches, "listed": [callbacks.LambdaCallback(on_epoch_end=lambda *_: list(batches))]}


def validation_shares_an_endless_shuffle():
    shuffled = rows().shuffle(16, seed=1)
    return {"x": shuffled.repeat().batch(4), "steps_per_epoch": 2, "validation_data": shuffled.batch(4)}


def a_variable_changes_within_a_pass():
    scale = tf.Variable(1.0)
    grow = callbacks.LambdaCallback(on_epoch_end=lambda *_: scale.assign_add(0.5))
    return {"x": rows().repeat().batch(4).map(lambda x, y: (x * scale, y)), "steps_per_epoch": 2, "listed": [grow]}


def parallel_augmentation():
    noise = keras.layers.GaussianNoise(0.1)
    return {"x": rows().batch(4).map(lambda x, y: (noise(x, training=True), y), num_parallel_calls=2)}


def variables_made_late():
    class Lookahead(callbacks.Callback):
        slow = None

        def on_train_batch_end(self, batch, logs=None):
            self.slow = self.slow or [tf.Variable(each) for each in self.model.get_weights()]
            self.model.set_weights(self.slow)

    return {"listed": [Lookahead()]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (a_callback_reads_the_shuffle, "a callback reads the fit's own shuffled"),
        (validation_shares_an_endless_shuffle, "draw from one shuffle"),
        (a_variable_changes_within_a_pass, "reads a variable that changes within a pass"),
        (parallel_augmentation, "Drop `num_parallel_calls`"),
        (variables_made_late, r"`Lookahead\.slow`.*get_state"),
        (lambda: {"listed": [programs.Cycle()]}, r"`Cycle\.rates`"),
    ],
)
def test_what_cant_be_exact_is_said_by_the_first_checkpoint(make, message):
    with pytest.raises(SafeTrainWarning, match=f"not exactly.*{message}"):
        fit_linear("run", **{"listed": [], **make()})
    assert not list(Path("run").glob("*.npz"))


def test_rerunning_two_phases_keeps_every_row_of_their_log():
    for _ in range(2):
        reseed()
        trainer, log = SafeTrainer(linear(), checkpoint_dir="run"), callbacks.CSVLogger("log.csv", append=True)
        trainer.fit(X, Y, epochs=2, callbacks=[log], verbose=0)
        trainer.fit(X, Y, epochs=4, initial_epoch=2, callbacks=[log], verbose=0)
    assert [row[0] for row in Path("log.csv").read_text().split()[1:]] == list("0123")


@pytest.mark.filterwarnings("ignore:Memory is growing")
def test_an_eager_fits_emergency_checkpoint_resumes_with_its_callbacks_state():
    def job(extra, **options):
        reseed()
        trainer = SafeTrainer(model := linear(run_eagerly=True), **options)
        trainer.fit(X, Y, 1, 2, 0, [programs.WarmUp(), *extra])
        return model.get_weights()

    expected, kept = job([]), []
    leak = callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: kept.append(np.ones(16 << 20, "uint8")))
    with pytest.raises(MemoryLimitError):
        job([leak], memory_limit=memory_usage() + (100 << 20))
    kept.clear()
    assert_identical(job([], checkpoint_dir=next(Path().glob("safetrain-emergency-*"))), expected)


@pytest.fixture
def replayed(monkeypatch):
    """The batches that resumed runs have read only to find their place."""
    counted, count = [], replay.Replay.__call__
    monkeypatch.setattr(replay.Replay, "__call__", lambda *args: (counted.append(None), count(*args)))
    monkeypatch.setattr(iterator_states, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(iterator_states, "_SECONDS_A_SECOND_SPENT", 0)
    return counted


def record(directory, extra, dataset, epochs=3):
    trainer = SafeTrainer(Recorder(), checkpoint_dir=directory)
    trainer.fit(dataset, steps_per_epoch=500, epochs=epochs, shuffle=False, callbacks=extra, verbose=0)
    return trainer.model.take()


def numbers(count=50):
    return tf.data.Dataset.from_tensor_slices(numbered(count))


def augmented():
    noise = keras.layers.GaussianNoise(1.0)
    return numbers().shuffle(50).repeat().batch(2).map(lambda x: noise(x, training=True)).prefetch(3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers().shuffle(20).repeat().batch(2),
        lambda: numbers().shuffle(50).batch(2).repeat().prefetch(2),
        lambda: numbers().cache().shuffle(9).shuffle(20).repeat().batch(2),
        lambda: tf.data.Dataset.sample_from_datasets([numbers().shuffle(9).repeat(), numbers(3).repeat()]).batch(2),
        augmented,
    ],
    ids=["repeat then batch", "batch then repeat", "two shuffles", "mixture", "augmented"],
)
@pytest.mark.parametrize("stop", [("on_epoch_begin", 3, False), ("on_train_batch_end", 1234, True)], ids=str)
def test_an_endless_pipeline_resumes_from_a_saved_iterator_state(make, stop, replayed):
    whole, resumed = whole_and_resumed(lambda *given: record(*given, make()), stop[:2], stop[2])
    assert resumed == whole
    assert len(replayed) < 500


def test_a_finished_fit_replays_nothing_and_a_replay_is_announced_shown_and_stopped(replayed, monkeypatch, capsys):
    monkeypatch.setattr("safetrain.data.datasets.MOST_BYTES", 0)
    monkeypatch.setattr("safetrain.data.datasets._WORTH_ANNOUNCING", 500)
    monkeypatch.setattr(replay, "_SECONDS_BETWEEN_LINES", 0.001)

    def run(epochs, extra=()):
        reseed()
        return record("run", list(extra), numbers().shuffle(20).repeat().batch(2), epochs)

    seen = run(2)
    assert "a resumed run will have to read the batches before it" in capsys.readouterr().err
    assert (run(2), replayed) == (seen, [])
    with pytest.raises(SystemExit):
        run(3, [callbacks.LambdaCallback(on_train_begin=lambda _: os.kill(os.getpid(), signal.SIGTERM))])
    assert len(replayed) == 1
    assert run(3)[: len(seen)] == seen
    assert "of at most 1,000 batches read" in capsys.readouterr().err


def test_the_private_names_of_iterator_states():
    shuffled = numbers().shuffle(9, seed=1)
    iterator = iter(dataset := shuffled.repeat())
    next(iterator)
    state = datasets.iterator_state(iterator)
    assert next(datasets.restored_iterator(dataset, state)) == next(iterator)
    assert (datasets.seeds_in(state), datasets.buffer_size(shuffled), datasets.reshuffles(shuffled)) == (1, 9, True)
    assert not datasets.reshuffles(numbers().shuffle(9, reshuffle_each_iteration=False))
    assert [datasets.keeps_files(numbers().cache(name)) for name in ("", "cache")] == [False, True]
    assert [datasets.is_parallel(numbers().map(tf.abs, calls)) for calls in (None, 1, 2)] == [False, False, True]
    assert datasets.sources_of(tf.data.experimental.CsvDataset(["a.csv"], [0.0]))[0] == "a.csv"
    assert not datasets.is_serial()
    assert models.direct_sublayers(model := linear()) == model.layers
    assert models.loss_settings(keras.losses.Huber(2.0)) == {"delta": 2.0}
