"""`patch()` gives Keras's results from our loop, keeps nothing alive, and never breaks a program that worked."""

import copy
import gc
import itertools
import pickle
import threading
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import safetrain
from safetrain._private import editions, keras_methods
from safetrain.patching import short_fits
from safetrain.patching.router import KeptTrainer
from tests.zoo import FEATURES, assert_close, assert_identical, classifier, data, linear, no_keras_loop, reseed, twins

X, Y = (each.astype("float32") for each in data(16))
QUIET = {"shuffle": False, "verbose": 0}


def all_six(model):
    def afresh(method):
        model.reset_metrics()  # Keras 3.12 carries them over into these methods
        return method(X, Y)

    return [
        model.fit(X, Y, epochs=2, batch_size=4, validation_split=0.25, **QUIET).history,
        model.evaluate(X, Y, verbose=0),
        model.predict(X, verbose=0),
        afresh(model.train_on_batch),
        afresh(model.test_on_batch),
        model.predict_on_batch(X),
    ]


def test_all_six_methods_give_the_results_of_keras_from_one_kept_trainer():
    theirs, ours = twins(linear)
    with safetrain.patch(jit=False):
        results = all_six(ours)
        assert "jit=False" in str(KeptTrainer.of(ours).plan)
    assert_close(results, all_six(theirs))
    assert no_keras_loop(ours)


def test_patching_twice_is_harmless_and_undoing_restores_everything():
    before, model = keras.Model.train_on_batch.__code__, linear()
    names = set(vars(model))
    first, second = safetrain.patch(), safetrain.patch()
    model.predict_on_batch(X)
    trainer = KeptTrainer.of(model)
    second.undo()
    second.undo()
    model.predict_on_batch(X)
    assert KeptTrainer.of(model) is trainer
    first.undo()
    assert keras.Model.train_on_batch.__code__ is before
    assert not any("safetrain" in name for name in set(vars(model)) - names)
    assert_close(keras_methods.own("predict_on_batch", editions.DEFAULT)(model, X), model(X))
    assert not no_keras_loop(model)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_the_trainer_dies_with_its_model_and_is_in_no_copy():
    with safetrain.patch():
        (model := classifier()).fit(X, Y, verbose=0)
        model.save("model.keras")
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), keras.saving.load_model("model.keras")):
            assert KeptTrainer.of(other) is None
            assert_identical(other.get_weights(), model.get_weights())
        assert b"safetrain" not in Path("model.keras").read_bytes()
        alive = weakref.ref(model), weakref.ref(KeptTrainer.of(model))
        del model
        gc.collect()
        assert [each() for each in alive] == [None, None]


@pytest.mark.parametrize(
    ("options", "error"),
    [({"jitt": True}, "no option `jitt`.*jit"), ({"model": 1}, "no option"), ({"jit": 3}, "`jit`")],
)
def test_a_bad_option_fails_and_patches_nothing(options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        safetrain.patch(**options)
    (model := linear()).predict_on_batch(X)
    assert not no_keras_loop(model)


def test_an_input_that_we_refuse_goes_to_keras_and_is_said_once(capsys):
    theirs, ours = twins(linear)
    with safetrain.patch():  # Keras broadcasts one label over the batch
        results = [ours.train_on_batch(X, Y[:1]) for _ in range(2)]
    assert_close(results, [theirs.train_on_batch(X, Y[:1]) for _ in range(2)])
    assert capsys.readouterr().err.count("Sequential.train_on_batch runs in Keras's own loop") == 1


def test_a_generator_that_we_have_looked_into_reaches_keras_whole(monkeypatch):
    def fit(model):
        batches = ((X[start : start + 4], Y[start : start + 4]) for start in itertools.cycle(range(0, 16, 4)))
        return model.fit(batches, steps_per_epoch=3, **QUIET).history

    theirs, ours = twins(linear)
    monkeypatch.setattr("safetrain.steps.keras_steps.KerasStep.trace", lambda *_: 1 / 0)
    with safetrain.patch():
        result = fit(ours)
    assert_close(result, fit(theirs))


def test_a_strategy_that_we_lack_goes_to_keras(capsys):
    with tf.distribute.experimental.CentralStorageStrategy().scope():
        model = linear()
    with safetrain.patch():
        assert model.predict(X, verbose=0).shape == (16, 1)
    assert "CentralStorageStrategy" in capsys.readouterr().err


def test_an_error_from_a_callback_or_in_mid_run_is_raised_and_nothing_runs_twice(capsys):
    calls = []

    def fail(*_):
        calls.append(None)
        raise KeyError

    def batches():
        yield from [(X, Y)] * 3
        fail()

    with safetrain.patch():
        with pytest.raises(KeyError):
            linear().fit(X, Y, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=fail)], verbose=0)
        with pytest.raises(KeyError):
            (model := linear()).fit(batches(), **QUIET)
        with pytest.raises(ValueError, match="Data cardinality"):
            linear().fit(X, Y[:3], verbose=0)
    assert (len(calls), int(model.optimizer.iterations)) == (2, 3)
    assert "own loop" not in capsys.readouterr().err


def test_callbacks_and_threads_may_call_the_model():
    theirs, ours = twins(linear)

    def program(model):
        seen = []

        def look(*_):
            seen.extend([model.evaluate(X, -Y, verbose=0), model.predict(X, verbose=0)])
            (thread := threading.Thread(target=lambda: seen.append(model.predict_on_batch(X)))).start()
            thread.join()

        looking = keras.callbacks.LambdaCallback(on_epoch_end=look)
        return model.fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=[looking], **QUIET).history, seen

    with safetrain.patch():
        result = program(ours)
    assert_close(result, program(theirs))


def test_an_override_runs_once():
    class Scaled(keras.Sequential):
        def predict(self, x, **more):
            return super().predict(x / 10, **more)

    with safetrain.patch():
        assert_close((model := Scaled([keras.Input((FEATURES,)), keras.layers.Dense(1)])).predict(X), model(X / 10))
    assert no_keras_loop(model)


class Stop(BaseException):
    pass


def test_each_fit_of_a_process_resumes_in_order():
    def script(directory, stop_at=None):
        reseed()
        epochs = []

        def begin(epoch, logs):
            if len(epochs) == stop_at:
                raise Stop
            epochs.append(epoch)

        with safetrain.patch(checkpoint_dir=directory):
            results = []
            for model in (linear(), classifier(keras.layers.Dropout(0.5))):
                for _ in range(2):
                    counting = keras.callbacks.LambdaCallback(on_epoch_begin=begin)
                    results += [model.fit(X, Y, epochs=2, verbose=0, callbacks=[counting]).history, np.random.random()]
                results.append(model.get_weights())
        return results, len(epochs)

    with pytest.raises(Stop):
        script("stopped", stop_at=5)
    (resumed, trained), (whole, _) = script("stopped"), script("whole")
    assert_identical(resumed, whole)
    assert trained == 3


def test_thousands_of_tiny_fits_would_cost_no_disk(monkeypatch):
    monkeypatch.setattr(short_fits, "_ALWAYS_SAVED", 2)

    def script():
        reseed()
        with safetrain.patch(checkpoint_dir="run"):
            model = linear()
            for _ in range(30):
                model.fit(np.random.normal(size=X.shape), Y, verbose=0)
            model.fit(tf.data.Dataset.from_tensors((X, Y)), **QUIET)
        return model.get_weights()

    weights = script()
    assert sorted(path.name.split("-")[1] for path in Path("run").glob("*.npz")) == ["fit1", "fit2", "fit31"]
    assert_identical(script(), weights)
