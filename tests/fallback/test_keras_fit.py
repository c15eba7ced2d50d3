"""In Keras's own loop, a fit keeps its checkpoints and its memory limit. Plain Keras is the oracle."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import safetrain
from safetrain._private import distribution, keras_methods
from safetrain.errors import CheckpointError, MemoryLimitError, SafeTrainWarning
from tests.fallback.programs import Killed, X, Y, check_kill_and_resume, program, shuffled, untraceable
from tests.zoo import assert_identical, linear

CENTRAL = tf.distribute.experimental.CentralStorageStrategy()
CASES = {
    "shuffled arrays": (lambda: (X, Y), {"batch_size": 4, "validation_split": 0.25}),
    "a shuffled data set, and an unbuilt model": (lambda: [shuffled()], {"shuffle": False, "built": False}),
    "an endless data set": (lambda: [shuffled().repeat()], {"shuffle": False, "steps_per_epoch": 4}),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_step_that_we_cant_trace_resumes_to_the_result_of_plain_keras(name):
    with untraceable():
        check_kill_and_resume(keras, CASES[name][0], **CASES[name][1])


@pytest.mark.slow
def test_so_does_another_strategy():
    check_kill_and_resume(keras, lambda: (X, Y), scope=CENTRAL.scope, dropout=0.0, shuffle=False)


@pytest.mark.slow
def test_so_does_an_input_that_we_refuse():
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")

    def make():
        made = strategy.distribute_datasets_from_function(lambda _: shuffled().repeat())
        assert isinstance(distribution.dataset_behind(made), tf.data.Dataset)
        return [made]

    check_kill_and_resume(keras, make, scope=strategy.scope, shuffle=False, steps_per_epoch=4)


def test_an_edited_fit_is_refused_and_the_weights_can_be_loaded():
    def fit(y):
        keras.utils.set_random_seed(0)
        with CENTRAL.scope():
            model = linear()
        with safetrain.patch(checkpoint_dir="run"):
            model.fit(X, y, epochs=2, verbose=0)
        return model

    trained = fit(Y)
    with pytest.raises(CheckpointError, match="data"):
        fit(Y + 1)
    safetrain.load_weights(fresh := linear(), "run")
    assert_identical(fresh.get_weights(), trained.get_weights())


@pytest.mark.slow
def test_an_early_stop_stays_a_stop():
    def fit():
        keras.utils.set_random_seed(0)
        stop = keras.callbacks.EarlyStopping("loss", min_delta=9, patience=1, restore_best_weights=True)
        return (model := linear()).fit(X, Y, epochs=9, verbose=0, callbacks=[stop]).history, model.get_weights()

    expected = fit()
    for _ in range(2):
        with safetrain.patch(checkpoint_dir="run"), untraceable():
            assert_identical(fit(), expected)
        safetrain.load_weights(fresh := linear(), "run")
        assert_identical(fresh.get_weights(), expected[1])


def test_a_list_of_the_users_own_keeps_its_hooks():
    class Counting(keras.callbacks.CallbackList):
        def on_epoch_end(self, epoch, logs=None):
            ended.append(epoch)
            super().on_epoch_end(epoch, logs)

    model, ended = linear(), []
    hooks = Counting(add_history=True, model=model)
    with safetrain.patch(checkpoint_dir="run"), untraceable():
        model.fit(X, Y, epochs=2, callbacks=hooks)
    assert (ended, len(hooks.callbacks), len(list(Path("run").glob("*.npz")))) == ([0, 1], 1, 2)


@pytest.mark.slow
def test_what_cant_be_rewound_is_said():
    def batches():
        while True:
            yield X, Y

    with safetrain.patch(checkpoint_dir="run"), untraceable(), pytest.warns(SafeTrainWarning, match="rewound"):  # noqa: SIM117
        with pytest.raises(Killed):
            program(keras, lambda: [batches()], kill_at=1, steps_per_epoch=2, shuffle=False)


def test_the_memory_limit_stops_it_and_names_its_checkpoint():
    kept = []
    leak = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: kept.append(b"x" * (400 << 20) * epoch))
    patch = safetrain.patch(checkpoint_dir="run", memory_limit=safetrain.memory_usage() + (300 << 20))
    with patch, untraceable(), pytest.raises(MemoryLimitError, match=r"in epoch 2.*saved in .*fit1-00000001"):
        linear().fit(X, Y, epochs=3, verbose=0, callbacks=[leak])


def test_skipped_epochs_move_the_iterator_of_keras_on():
    def first_row(skipped):
        rows = []

        class Model(keras.Model):
            def train_step(self, batch):
                rows.append(float(batch[0]))
                return {}

        (model := Model()).compile(run_eagerly=True)
        skip = keras.callbacks.LambdaCallback(on_train_begin=lambda _: keras_methods.skip_epochs(skipped, reading=True))
        numbers = tf.data.Dataset.from_tensor_slices(np.arange(99.0)).batch(1)
        with safetrain.patch(), untraceable(), pytest.MonkeyPatch.context() as patch:
            patch.setattr("safetrain.patching.router.KeptTrainer.call", lambda *_: 1 / 0)
            model.fit(numbers, steps_per_epoch=5, verbose=0, shuffle=False, callbacks=[skip])
        return rows[0]

    assert [first_row(0), first_row(3)] == [0, 15]
