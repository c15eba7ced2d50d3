"""A model's own `fit` and its kin run, and land in our loop. Keras's own result is the oracle."""

import functools
import inspect
import threading

import keras
import numpy as np
import pytest

from safetrain import SafeTrainer
from safetrain._private import editions, keras_methods
from safetrain.errors import SafeTrainWarning
from tests.zoo import FEATURES, assert_close, assert_identical, data, linear, no_keras_loop, twins

X, Y = data()
QUIET = {"shuffle": False, "verbose": 0}


def build(kind):
    model = kind([keras.Input((FEATURES,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def scaling(name):
    def method(self, x, *args, scale=10, **kwargs):
        return getattr(keras.Sequential, name)(self, x / scale, *args, **kwargs)

    return method


Scaling = type("Scaling", (keras.Sequential,), {name: scaling(name) for name in keras_methods.NAMES})


class Preprocessing(Scaling):
    """Like a keras-hub Task, it has validation data go through its `evaluate`."""

    def evaluate(self, x, *args, **kwargs):
        kwargs.pop(keras_methods.CACHED_VALIDATION, None)
        return super().evaluate(x, *args, **kwargs)


@pytest.mark.parametrize("name", keras_methods.NAMES)
def test_an_override_runs_with_its_extra_arguments_and_lands_in_our_loop(name):
    theirs, ours = twins(lambda: build(Scaling))
    given = (X,) if name.startswith("predict") else (X, Y)
    options = {"scale": 3, **({} if "batch" in name else {"verbose": 0}), **(QUIET if name == "fit" else {})}
    results = [getattr(each, name)(*given, **options) for each in (SafeTrainer(ours), theirs)]
    assert_close(*[getattr(result, "history", result) for result in results])
    assert_close(ours.get_weights(), theirs.get_weights())
    assert no_keras_loop(ours)
    assert not no_keras_loop(theirs)


@pytest.mark.parametrize("kind", [Scaling, Preprocessing])
@pytest.mark.parametrize(
    "held_out", [{"validation_data": (X * 5, Y)}, {"validation_split": 0.25}], ids=["data", "split"]
)
def test_validation_goes_through_an_overridden_evaluate_as_in_keras(kind, held_out):
    theirs, ours = twins(lambda: build(kind))
    histories = [each.fit(X, Y, epochs=2, **held_out, **QUIET).history for each in (SafeTrainer(ours), theirs)]
    assert_close(*histories)
    assert no_keras_loop(ours)


def test_such_a_fit_resumes_exactly():
    def fit(model, directory, epochs):
        SafeTrainer(model, checkpoint_dir=directory, seed=0).fit(X, Y, epochs=epochs, validation_data=(X, Y), verbose=0)
        return model.get_weights()

    whole, first = twins(lambda: build(Preprocessing))
    fit(first, "stopped", 1)
    keras.utils.set_random_seed(0)
    assert_identical(fit(build(Preprocessing), "stopped", 3), fit(whole, "whole", 3))


def test_a_library_that_has_wrapped_the_class_method_sees_the_call(monkeypatch):
    original, seen = keras.Model.fit, []

    @functools.wraps(original)
    def logged(*args, **kwargs):
        seen.append(inspect.signature(original).bind(*args, **kwargs).arguments["epochs"])
        return original(*args, **kwargs)

    monkeypatch.setattr(keras.Model, "fit", logged, raising=False)
    trainer = SafeTrainer(model := linear())
    assert not keras_methods.is_stock(model, "fit")
    assert trainer.fit(X, Y, epochs=2, verbose=0, drop_remainder=True).params["steps"] == 1
    assert seen == [2]
    assert no_keras_loop(model)


def test_an_override_that_uses_a_trainer_itself_runs_once():
    class Own(keras.Sequential):
        def predict(self, x, **more):
            return SafeTrainer(self).predict(x / 10, **more)

    model = build(Own)
    assert_close(model.predict(X, verbose=0), model(X / 10))
    assert_close(SafeTrainer(model).predict(X, verbose=0), model(X / 10))


@pytest.mark.parametrize("on", ["instance", "class"])
def test_a_method_that_was_replaced_by_a_trainers(on, monkeypatch):
    trainer = SafeTrainer(model := linear())
    if on == "instance":
        model.fit = trainer.fit
    else:
        monkeypatch.setattr(keras.Model, "fit", lambda self, *a, **k: SafeTrainer(self).fit(*a, **k), raising=False)
    model.fit(X, Y, verbose=0)
    trainer.fit(X, Y, verbose=0)
    assert int(model.optimizer.iterations) == 4
    assert trainer.plan


def test_other_models_and_threads_keep_the_methods_of_keras():
    inner, elsewhere = linear(), linear()

    class Outer(keras.Sequential):
        def fit(self, *args, **kwargs):
            inner.fit(*args, **kwargs)
            (thread := threading.Thread(target=elsewhere.predict_on_batch, args=(X,))).start()
            thread.join()
            return super().fit(*args, **kwargs)

    SafeTrainer(outer := build(Outer)).fit(X, Y, verbose=0)
    assert [no_keras_loop(each) for each in (outer, inner, elsewhere)] == [True, False, False]


def test_the_methods_of_keras_are_as_before_after_an_error():
    before = keras.Model.train_on_batch.__code__
    with pytest.raises(ZeroDivisionError), keras_methods.diverted(lambda *_: lambda *_: 1 / 0, editions.DEFAULT):
        linear().train_on_batch(X, Y)
    assert keras.Model.train_on_batch.__code__ is before
    assert np.isfinite(linear().train_on_batch(X, Y))


def test_a_fit_that_never_reaches_the_loop_says_so():
    class Closed(keras.Sequential):
        def fit(self, x, y):
            return "solved"

    with pytest.warns(SafeTrainWarning, match=r"Closed\.fit never called"):
        assert SafeTrainer(build(Closed)).fit(X, Y) == "solved"
