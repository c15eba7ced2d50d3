import copy
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import safetrain
from safetrain import RetraceError, TraceError
from safetrain.errors import SafeTrainWarning
from safetrain.testing import assert_no_leak

ONES = tf.ones((2, 3))


def test_varying_numbers_and_lengths_settle_on_a_few_traces():
    @safetrain.step
    def scaled(x, scale, step, *, offset=0):
        assert x.shape[0] == 2
        return tf.reduce_sum(x) * scale * 0.5**step + offset

    for step in range(1, 30):
        scale = 1 if step < 3 else 1 / step
        assert float(scaled(np.ones((2, step)), scale, step=step)) == pytest.approx(
            2 * step * scale * 0.5**step, rel=1e-5
        )
    assert scaled.trace_count <= 4


def test_numpy_floats_become_floatx_and_tensors_keep_their_dtype():
    results = safetrain.step(lambda *values: values)(
        np.ones(2), np.float64(1), tf.ones(2, tf.float64), np.ones(2, "uint8"), None
    )
    assert [getattr(value, "dtype", None) for value in results] == [tf.float32, tf.float32, tf.float64, tf.uint8, None]


def test_a_number_that_the_body_needs_static_stays_so_under_the_cap():
    @safetrain.step(max_traces=3)
    def repeated(x, times, scale):
        return tf.concat([x] * times, 0) * scale

    for times, scale in [(1, 0.5), (2, 1.5), (2, 2.5), (3, 3.5)]:
        np.testing.assert_array_equal(repeated(ONES, times, scale), np.full((2 * times, 3), scale))
    with pytest.raises(RetraceError, match=r"`times`.* was 3, and is now 4"):
        repeated(ONES, 4, 1.0)
    assert repeated(ONES, 2, 9.0).shape == (4, 3)


def test_static_names_stay_python_numbers():
    is_python = safetrain.step(lambda a, b: (isinstance(a, int), isinstance(b, int)), static="a")
    assert [[bool(flag) for flag in is_python(n, n)] for n in (1, 2)] == [[True, True], [True, False]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a", "b", "c"], "`value`.* was 'b', and is now 'c'"),
        (
            [{"k": tf.zeros([1] * rank)} for rank in (1, 2, 3)],
            r"`value\['k'\]`.* float32\[1, 1\], .* float32\[1, 1, 1\]",
        ),
        ([[ONES] * count for count in (1, 2, 3)], r"structure.*value\[2\]"),
        ([tf.Variable(0.0) for _ in range(3)], "`value`.*Variable"),
    ],
)
def test_anything_else_that_varies_is_named_with_its_old_and_new_values(values, message):
    traced = safetrain.step(lambda value: 0, max_traces=2)
    with pytest.raises(RetraceError, match=message):
        for value in values:
            traced(value)
    assert traced.trace_count == 2


def test_a_value_read_from_outside_is_never_stale():
    rate = 1.0
    traced = safetrain.step(lambda x: x * rate, max_traces=2)
    for rate in (1.0, 2.0, 1.0, 2.0):
        assert float(traced(tf.constant(1.0))) == rate
    rate = 3.0
    with pytest.raises(RetraceError, match=r"`rate`.* was 2\.0, and is now 3\.0"):
        traced(tf.constant(1.0))


def test_a_models_trainable_flag_is_never_stale():
    layer = keras.layers.Dense(1)
    count = safetrain.step(lambda model: (model(ONES), len(model.trainable_weights))[1])
    assert int(count(layer)) == int(count(layer)) == 2 and count.trace_count == 1
    layer.trainable = False
    assert int(count(layer)) == 0


def test_frozen_python_is_an_error_here_too():
    kept = []
    with pytest.raises(TraceError, match="`kept`"):
        safetrain.step(lambda x: kept.append(x))(ONES)


def test_python_behind_numpy_function_and_a_key_named_like_an_attribute_are_no_staleness():
    class World:
        turn = 0

        def advance(self):
            self.turn += 1
            return np.int64(self.turn)

    world = World()
    play = safetrain.step(lambda owner: {"steps": tf.numpy_function(world.advance, [], tf.int64)}, max_traces=1)
    learner = Learner(1.0)
    assert [int(play(learner)["steps"]) for learner.steps in range(3)] == [1, 2, 3]


def test_a_varying_int_does_not_overflow():
    product = safetrain.step(lambda step: tf.cast(step * 100_000, tf.float32))
    assert [float(product(step)) for step in (1, 30_000)] == [1e5, 3e9]


def test_a_signature_fixes_one_trace_and_is_checked():
    total = safetrain.step(
        lambda x, power: tf.reduce_sum(x**power), signature=[tf.TensorSpec([None]), tf.TensorSpec([])]
    )
    assert [float(total([2.0] * n, n)) for n in (1, 2, 3)] == [2, 8, 24] and total.trace_count == 1
    with pytest.raises(TypeError, match=r"`x` is float32\[2, 3\]"):
        total(ONES, 1)


def test_a_body_that_reads_a_length_gets_exact_shapes():
    last = safetrain.step(lambda x: x[:, x.shape[1] - 1])
    assert [float(last(np.arange(n, dtype=float)[None])[0]) for n in (2, 3, 4)] == [1, 2, 3]


@pytest.mark.parametrize("jit", [False, True])
def test_a_step_works_under_a_tape_and_inside_other_traces(jit):
    weight = tf.Variable(3.0)
    square = safetrain.step(lambda x: tf.gather([(weight * x) ** 2], 0), jit=jit)
    with tf.GradientTape() as tape:
        value = square(tf.constant(2.0))
    assert float(tape.gradient(value, weight)) == 24
    assert float(tf.function(lambda x: square(x) + 1)(tf.constant(1.0))) == 10


def test_jit_compiles_a_bounded_number_of_shapes_and_hides_no_error():
    calls = tf.Variable(0)

    @safetrain.step(jit=True, max_traces=2)
    def pick(x, index):
        calls.assign_add(1)
        return tf.gather(x, index, axis=1)

    with pytest.raises(tf.errors.InvalidArgumentError):
        pick(ONES, tf.constant(3))
    assert int(calls) <= 1
    with pytest.warns(SafeTrainWarning, match="2 shapes"):
        assert [float(pick(np.arange(n, dtype=float)[None], tf.constant(n - 1))[0]) for n in (4, 5, 6)] == [3, 4, 5]


class Learner:
    def __init__(self, scale):
        self.scale, self.steps = scale, 0

    @safetrain.step
    def apply(self, x):
        return self.scale * x


def test_a_method_has_traces_for_each_instance_which_go_with_it():
    gc.collect()
    functions = set(context.context().list_function_names())
    first, second = Learner(2.0), Learner(3.0)
    for first.steps in range(3):
        assert (float(first.apply(ONES)[0, 0]), float(second.apply(ONES)[0, 0])) == (2, 3)
    assert (first.apply.trace_count, copy.deepcopy(first).apply.trace_count) == (1, 0)
    alive = weakref.ref(first)
    del first, second
    assert alive() is None
    gc.collect()
    assert set(context.context().list_function_names()) <= functions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static": ["y"]}, "static"),
        ({"jit": "auto"}, "jit"),
        ({"max_traces": 0}, "max_traces"),
        ({"signature": [1]}, "TensorSpec"),
    ],
)
def test_bad_options_fail_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        safetrain.step(lambda x: x, **options)


def test_an_annealed_float_leaks_under_tf_function_and_not_under_step():
    def round_with(decorator):
        traced, rates = (
            decorator(lambda x, rate: x * rate + np.ones(200_000, "float32")),
            iter(np.linspace(1, 2, 999).tolist()),
        )
        return lambda: traced(tf.constant(1.0), next(rates))

    assert_no_leak(round_with(safetrain.step))
    with pytest.raises(AssertionError, match=r"(?i)trac"):
        assert_no_leak(round_with(tf.function))
