"""What `diagnose` and `assert_no_leak` promise, whatever the cause."""

import functools
import gc
import sys
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import safetrain
from safetrain._private import hooks
from safetrain.doctor.diagnose import diagnose
from safetrain.leaks.calls import CallLog
from safetrain.testing import assert_no_leak
from tests.doctor import programs


def hooked_functions():
    observer = hooks.Hooks(CallLog())
    observer.remove()
    return [vars(owner)[name] for owner, name, _ in observer._targets()]


def test_no_patch_is_left_behind_even_when_the_function_raises():
    before, tracer, seen = hooked_functions(), sys.gettrace(), []

    def fail():
        seen.extend(hooked_functions())
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        diagnose(fail)
    assert all(during is not original for during, original in zip(seen, before, strict=True))
    assert hooked_functions() == before
    assert sys.gettrace() is tracer


def test_watching_changes_no_result():
    def run(drive):
        keras.utils.set_random_seed(3)
        model, losses = programs.small_model(), []

        def round_():
            x = tf.random.normal((8, 16)) + np.random.normal()
            losses.append(float(model.train_on_batch(x, tf.random.uniform((8, 1), seed=5))))

        drive(round_)
        return losses[:7]

    try:
        assert run(functools.partial(diagnose, rounds=4)) == run(lambda round_: [round_() for _ in range(7)])
    finally:
        tf.random.set_seed(None)


def test_a_diagnosis_keeps_nothing_of_the_program_alive():
    class Holder(list):
        pass

    kept = Holder()
    alive, round_ = weakref.ref(kept), functools.partial(lambda into: into.append(programs.megabyte()), kept)
    found = diagnose(round_)
    del kept, round_
    gc.collect()
    assert found.cause == "retained-objects"
    assert alive() is None


@pytest.mark.parametrize("rounds", [1, 3])
def test_too_few_rounds_cant_tell(rounds):
    found = diagnose(lambda: None, rounds=rounds)
    assert (found.leaking, found.cause, found.where, found.fix) == (None, None, None, None)
    assert str(found).startswith("Can't tell.")
    with pytest.raises(AssertionError, match="Can't tell"):
        assert_no_leak(lambda: None, rounds=rounds)


def test_assert_no_leak_fails_with_the_cause_the_line_and_the_fix():
    leak = programs.LEAKS["decay_epsilon"]
    with pytest.raises(AssertionError) as failure:
        assert_no_leak(leak.program())
    for part in ("retracing", leak.where, "`epsilon` is a new Python float", "`tf.constant(epsilon)`"):
        assert part in str(failure.value)


def test_a_safetrainer_is_healthy_until_its_callback_keeps_something():
    x, kept = np.ones((256, 16), "float32"), []
    keep = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: kept.append(programs.megabyte()))
    with safetrain.SafeTrainer(programs.small_model()) as trainer:
        assert_no_leak(lambda: trainer.fit(x, x[:, :1], verbose=0))
        found = diagnose(lambda: trainer.fit(x, x[:, :1], callbacks=[keep], verbose=0))
    assert (found.cause, found.subject) == ("retained-objects", "kept"), found
    assert "kept.append" in found.findings[0].code


def test_weighing_runs_none_of_the_programs_code():
    class Touchy:
        def fail(self, *args):
            touched.append(args)
            raise RuntimeError

        __getattr__ = __len__ = __iter__ = __sizeof__ = __eq__ = __repr__ = __bool__ = fail
        __hash__ = object.__hash__

    touched, kept = [], {Touchy(): Touchy()}
    found = diagnose(lambda: kept.update({Touchy(): programs.megabyte()}))
    assert (found.subject, touched) == ("kept", [])


def generator():
    yield


@pytest.mark.parametrize(
    ("fn", "rounds", "error", "message"),
    [
        (None, 12, TypeError, "not `step\\(\\)`"),
        (lambda i: None, 12, TypeError, "missing a required argument: 'i'"),
        (generator, 12, TypeError, "doesn't run it"),
        (pytest.fail, 0, ValueError, "1 or more"),
        (pytest.fail, 2.5, TypeError, "whole number"),
        (pytest.fail, True, TypeError, "whole number"),
    ],
)
def test_bad_arguments_are_refused_before_any_call(fn, rounds, error, message):
    with pytest.raises(error, match=message):
        diagnose(fn, rounds=rounds)
