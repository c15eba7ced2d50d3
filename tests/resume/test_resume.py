"""A stopped run resumes to the weights that it would have reached, or says beforehand why it can't."""

import os
import queue
import re
import signal
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers

from examples.ports import gan
from safetrain import CheckpointError, MemoryLimitError, SafeTrainer, memory_usage, safe_dataset
from safetrain.errors import SafeTrainWarning
from safetrain.resume.schedule import Schedule
from tests.zoo import Recorder, assert_identical, classifier, data, linear, numbered, reseed

X, Y = data(40)


class Crash(Exception):
    pass


def at_call(number, hook, action):
    """Return a callback that acts on the nth call of a hook."""
    calls = iter(range(1, 10**6))
    return callbacks.LambdaCallback(**{hook: lambda *_, **__: next(calls) == number and action()})


def crash():
    raise Crash


def send(number):
    return lambda: os.kill(os.getpid(), number)


def compiled_job(extra, **options):
    keras.utils.set_random_seed(0)
    model = classifier(layers.Dropout(0.3), optimizer=keras.optimizers.Adam(0.05, use_ema=True), metrics=None)
    listed = [
        callbacks.LearningRateScheduler(lambda _, rate: 0.9 * rate),
        callbacks.ReduceLROnPlateau(patience=2, min_delta=9),
        callbacks.EarlyStopping(patience=3, min_delta=9, restore_best_weights=True),
        callbacks.CSVLogger("log.csv"),
    ]
    history = SafeTrainer(model, **options).fit(X, Y, 8, 9, 0, listed + extra, validation_split=0.2)
    return (
        [np.array(each) for each in model.variables + model.optimizer.variables],
        history.history,
        history.epoch,
        Path("log.csv").read_text(),
    )


@pytest.mark.parametrize("options", [{"jit": False}, {"jit": True}, {"run_eagerly": True}], ids=str)
def test_a_run_stopped_again_and_again_ends_bit_identically(options, capsys):
    expected = compiled_job([], **options)
    stops = [
        (at_call(7, "on_train_batch_end", crash), Crash),
        (at_call(1, "on_test_batch_end", send(signal.SIGTERM)), SystemExit),
        (at_call(6, "on_train_batch_end", send(signal.SIGINT)), KeyboardInterrupt),
    ]
    for stop, error in stops if options == {"jit": False} else stops[:1]:
        with pytest.raises(error):
            compiled_job([stop], checkpoint_dir="run", checkpoint_every=3, **options)
    assert_identical(compiled_job([], checkpoint_dir="run", **options), expected)
    assert "resuming at step 2 of epoch" in capsys.readouterr().err
    if options == {"jit": False}:
        assert_identical(compiled_job([at_call(1, "on_epoch_begin", crash)], checkpoint_dir="run", **options), expected)
        assert "already finished" in capsys.readouterr().err
        assert len(list(Path("run").glob("*.npz"))) == 2


class Tally(callbacks.Callback):
    def __init__(self, rng):
        super().__init__()
        self.rng, self.draws = rng, []

    def on_epoch_end(self, epoch, logs=None):
        self.draws.append(self.rng.random())

    def get_state(self):
        return self.draws

    def set_state(self, state):
        self.draws = state


def test_a_gan_with_a_generator_and_tracked_objects_resumes_exactly():
    def job(extra, **options):
        keras.utils.set_random_seed(0)
        (generator, train_step), tally = gan.build(), Tally(np.random.default_rng(0))
        trainer = SafeTrainer(train_step=train_step, track=[tally.rng], **options)
        history = trainer.fit(*gan.data(32), batch_size=8, epochs=3, callbacks=[tally, *extra], verbose=0)
        return generator.get_weights(), history.history, tally.draws

    with pytest.raises(SystemExit) as stopped:
        job([at_call(6, "on_train_batch_end", send(signal.SIGUSR1))], checkpoint_dir="run")
    assert stopped.value.code == 128 + signal.SIGUSR1
    assert_identical(job([], checkpoint_dir="run"), job([]))


def test_a_step_resumes_beside_a_compiled_model_and_variables_that_only_its_trace_shows():
    def job(extra, **options):
        keras.utils.set_random_seed(0)
        model, optimizer = linear(), keras.optimizers.SGD(0.1)
        hidden = queue.SimpleQueue()
        hidden.put([tf.Variable(tf.ones(size)) for size in range(1, 6)])

        def train_step(x):
            hidden.put(variables := hidden.get())
            scale = sum(tf.reduce_sum(variable.assign(0.5 * variable)) for variable in variables)
            optimizer.apply([scale * tf.ones_like(weight) for weight in model.weights], model.weights)

        SafeTrainer(model, train_step=train_step, **options).fit(X, epochs=2, callbacks=extra, verbose=0)
        return model.get_weights()

    with pytest.raises(Crash):
        job([at_call(2, "on_epoch_begin", crash)], checkpoint_dir="run")
    assert_identical(job([], checkpoint_dir="run"), job([]))


def rows():
    return tf.data.Dataset.from_tensor_slices(numbered(12))


class Pages(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return numbered(12)[2 * index : 2 * index + 2]


@pytest.mark.filterwarnings("ignore:Your input ran out", "ignore:`shuffle=True`")
@pytest.mark.parametrize(
    ("source", "steps"),
    [
        (lambda: numbered(12), 4),
        (lambda: rows().shuffle(12, seed=1).batch(2).prefetch(1), None),
        (lambda: rows().shuffle(5).repeat().batch(2), 5),
        (lambda: rows().shuffle(12).repeat(2).filter(lambda row: row[0] < 6).batch(2), None),
        (lambda: rows().shuffle(12).cache().shuffle(3).batch(2), None),
        (
            lambda: rows().batch(4).flat_map(lambda part: tf.data.Dataset.from_tensor_slices(part).shuffle(4)).batch(2),
            None,
        ),
        (lambda: safe_dataset(numbered(12), batch_size=2, shuffle=True), None),
        (Pages, None),
        (lambda: rows().shuffle(12).map(tf.identity).shuffle(3).batch(2), None),
    ],
    ids=["arrays", "shuffled", "endless", "no length", "cached", "nested", "safe_dataset", "PyDataset", "two shuffles"],
)
def test_a_resumed_run_sees_exactly_the_remaining_batches(source, steps):
    def job(extra, **options):
        keras.utils.set_random_seed(0)
        trainer = SafeTrainer(Recorder(), **options)
        trainer.fit(source(), batch_size=2, epochs=4, steps_per_epoch=steps, callbacks=extra, verbose=0)
        return trainer.model.take()

    with pytest.raises(Crash):
        job([at_call(3, "on_epoch_end", crash)], checkpoint_dir="run", checkpoint_every=9)
    assert job([], checkpoint_dir="run") == job([])


def test_more_epochs_continue_a_finished_fit_and_each_fit_has_its_own_checkpoints():
    def job(epochs, second_fit=False, **options):
        trainer = SafeTrainer(Recorder(), seed=0, **options)
        history = trainer.fit(numbered(8), epochs=epochs, verbose=0)
        if second_fit:
            trainer.fit(numbered(3), shuffle=False, verbose=0)
        return trainer.model.take(), history.epoch

    job(2, checkpoint_dir="run")
    rows_seen, epochs = job(3)
    assert job(3, checkpoint_dir="run") == (rows_seen, epochs)
    for _ in range(2):
        assert job(3, True, checkpoint_dir="run") == ([*rows_seen, 0, 1, 2], epochs)


def test_after_ctrl_c_the_same_trainer_resumes():
    trainer = SafeTrainer(Recorder(), checkpoint_dir="run")
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(
            numbered(8), batch_size=2, callbacks=[at_call(2, "on_train_batch_end", send(signal.SIGINT))], verbose=0
        )
    trainer.fit(numbered(8), batch_size=2, verbose=0)
    assert sorted(trainer.model.take()) == list(range(8))


def other_model(units=1, activation=None, optimizer="sgd", loss="mse"):
    model = keras.Sequential([keras.Input((5,)), layers.Dense(units, activation)])
    model.compile(optimizer, loss)
    return model


def test_another_runs_checkpoint_is_refused_and_left_alone():
    SafeTrainer(other_model(), checkpoint_dir="run").fit(X, Y, verbose=0)
    Path("run/notes.txt").write_text("mine")
    files = {path: path.read_bytes() for path in Path("run").iterdir()}
    for model, given, message in [
        ({}, {"y": Y[::-1]}, "its data is"),
        ({}, {"batch_size": 8}, "batch size is 32, and this run's is 8"),
        ({}, {"validation_data": (X, Y)}, "validation data"),
        ({"units": 3}, {"y": X[:, :3]}, "its data is"),
        ({"activation": "relu"}, {}, "relu"),
        ({"loss": "mae"}, {}, "loss is mse"),
        ({}, {"epochs": 0}, "has epochs=0"),
        ({"optimizer": "adam"}, {}, "another run"),
        ({"optimizer": keras.optimizers.SGD(0.5)}, {}, "learning rate"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            SafeTrainer(other_model(**model), checkpoint_dir="run").fit(**{"x": X, "y": Y, **given})
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == files

    model = other_model()
    SafeTrainer(model, checkpoint_dir="run", resume=False).fit(X, Y, verbose=0)
    assert int(model.optimizer.iterations) == 2 and Path("run/notes.txt").exists()
    assert [path.name for path in Path("run").glob("*.npz")] == ["safetrain-fit1-00000002.npz"]


def fit_with_checkpoints(dataset):
    SafeTrainer(Recorder(), checkpoint_dir="run").fit(dataset.batch(2), shuffle=False, verbose=0)


@pytest.mark.parametrize(
    "fold",
    [
        lambda k: tf.data.Dataset.from_tensor_slices(numbered(8) + k),
        lambda k: rows().filter(lambda row: row[0] % 2 == k),
    ],
)
def test_another_fold_of_a_dataset_is_refused(fold):
    fit_with_checkpoints(fold(0))
    with pytest.raises(CheckpointError, match="its data is"):
        fit_with_checkpoints(fold(1))


def test_the_same_files_in_another_order_resume_with_a_warning():
    def listed(names):
        return tf.data.Dataset.from_tensor_slices(names).map(lambda name: tf.strings.length(name)[None])

    fit_with_checkpoints(listed(["a", "bb"]))
    with pytest.warns(SafeTrainWarning, match="another order"):
        fit_with_checkpoints(listed(["bb", "a"]))


def test_a_step_that_reads_another_number_or_a_loss_with_another_setting_is_another_run():
    def job(weight):
        variable, optimizer = tf.Variable(0.0), keras.optimizers.SGD()
        trainer = SafeTrainer(
            train_step=lambda: optimizer.apply([tf.constant(weight)], [variable]), checkpoint_dir="step"
        )
        trainer.fit(steps_per_epoch=1, verbose=0)

    def compiled(delta):
        SafeTrainer(other_model(loss=keras.losses.Huber(delta)), checkpoint_dir="run").fit(X[:4], Y[:4], verbose=0)

    for run, message in [(job, "`weight` is 1,"), (compiled, "delta is 1,")]:
        run(1.0)
        with pytest.raises(CheckpointError, match=message):
            run(2.0)


def test_an_eager_step_resumes_keras_global_seed():
    def job(extra, **options):
        reseed()
        trainer = SafeTrainer(train_step=lambda: keras.random.normal(()), run_eagerly=True, **options)
        return trainer.fit(steps_per_epoch=2, epochs=2, callbacks=extra, verbose=0).history

    expected = job([], checkpoint_dir="undisturbed")
    with pytest.raises(Crash):
        job([at_call(2, "on_epoch_begin", crash)], checkpoint_dir="run")
    assert job([], checkpoint_dir="run") == expected


def test_a_second_fit_in_the_directory_is_locked_out():
    def second_fit():
        SafeTrainer(Recorder(), checkpoint_dir="run").fit(numbered(2), verbose=0)

    with pytest.raises(CheckpointError, match="Another run is writing"):
        SafeTrainer(Recorder(), checkpoint_dir="run").fit(
            numbered(2), callbacks=[at_call(1, "on_epoch_end", second_fit)], verbose=0
        )
    second_fit()


@pytest.mark.parametrize(
    ("train_step", "source", "message"),
    [
        (lambda x: tf.random.normal([]), lambda: numbered(2), "RandomStandardNormal.*tf.random.Generator"),
        (lambda x: None, lambda: iter([numbered(2)]), "generator can't be rewound"),
        (lambda x: None, lambda: rows().map(lambda x: x + tf.random.uniform([])), "RandomUniform.*stateless"),
        (lambda x: None, lambda: rows().map(tf.abs, num_parallel_calls=2, deterministic=False), "deterministic=False"),
        (lambda x: None, lambda: (tf.random.set_seed(None), rows().shuffle(4))[1], "without a seed"),
    ],
)
def test_a_resume_that_cant_be_exact_is_announced_at_the_start(train_step, source, message):
    with pytest.warns(SafeTrainWarning, match=f"not exactly.*{message}"), pytest.raises(Crash):
        trainer = SafeTrainer(train_step=train_step, checkpoint_dir="run")
        trainer.fit(source(), shuffle=False, callbacks=[at_call(1, "on_epoch_begin", crash)], verbose=0)


@pytest.mark.filterwarnings("ignore:Memory is growing")
def test_at_the_limit_an_emergency_checkpoint_is_written_and_resumes():
    kept = []
    leak = callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: kept.append(np.ones(8 << 20, "uint8")))
    trainer = SafeTrainer(Recorder(), memory_limit=memory_usage() + (100 << 20))
    with pytest.raises(MemoryLimitError, match=r"stopped at step \d+ of epoch 1.*limit") as stopped:
        trainer.fit(numbered(120), batch_size=1, callbacks=[leak], verbose=0)
    kept.clear()
    model = Recorder()
    SafeTrainer(model, checkpoint_dir=re.search("checkpoint_dir='(.*)'", str(stopped.value))[1]).fit(
        numbered(120), batch_size=1, verbose=0
    )
    assert sorted(model.take()) == list(range(120))


def test_a_run_that_cant_fit_is_refused_before_it_starts():
    x, model = np.broadcast_to(np.ones(5), (200_000_000, 5)), linear()
    trainer = SafeTrainer(model, memory_limit=memory_usage() + (200 << 20))
    with pytest.raises(MemoryLimitError, match="no room for the batches"):
        trainer.fit(x, x[:, 0], batch_size=50_000_000)
    with pytest.raises(MemoryLimitError, match="no room for the predictions"):
        trainer.predict(x, verbose=0)
    assert int(model.optimizer.iterations) == 0


def test_steady_growth_that_will_reach_the_limit_is_announced_once(monkeypatch):
    monkeypatch.setattr("safetrain.loop.stops._SECONDS_BETWEEN_FORECASTS", 0.1)
    kept = []

    def leak(*_, **__):
        kept.append(np.ones(1 << 20, "uint8"))
        time.sleep(0.02)

    trainer = SafeTrainer(Recorder(room=9000), memory_limit=memory_usage() + (500 << 20))
    with pytest.raises(SafeTrainWarning, match="will reach its limit in about"):  # warnings are errors in tests
        trainer.fit(
            numbered(9000), batch_size=1, callbacks=[callbacks.LambdaCallback(on_train_batch_end=leak)], verbose=0
        )


def test_a_warm_up_far_below_the_limit_isnt_announced(monkeypatch):
    monkeypatch.setattr("safetrain.loop.stops._SECONDS_BETWEEN_FORECASTS", 0.1)
    kept, trainer = [], SafeTrainer(Recorder(room=9000), memory_limit=memory_usage() + (4 << 30))

    def fill_a_cache(*_, **__):
        kept.append(np.ones(256 << 10, "uint8"))
        time.sleep(0.03)
        trainer.model.stop_training = len(kept) == 200

    cache = callbacks.LambdaCallback(on_train_batch_end=fill_a_cache)
    trainer.fit(numbered(9000), batch_size=1, epochs=1000, callbacks=[cache], verbose=0)  # warnings are errors in tests
    assert len(kept) == 200


@pytest.mark.parametrize(
    ("text", "seconds"), [("10min", 600), ("90 s", 90), ("1.5h", 5400), ("2 Minutes", 120), ("30secs", 30)]
)
def test_checkpoint_every_takes_times_as_people_type_them(text, seconds):
    assert Schedule.parse(text).seconds == seconds


def test_checkpoints_come_by_the_clock():
    trainer = SafeTrainer(Recorder(), checkpoint_dir="run", checkpoint_every="0.000001s")
    with pytest.raises(Crash):
        trainer.fit(numbered(8), batch_size=1, callbacks=[at_call(4, "on_train_batch_end", crash)], verbose=0)
    assert Path("run/safetrain-fit1-00000003.npz").exists()
