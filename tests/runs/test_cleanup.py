import gc
import warnings
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

from safetrain import SafeTrainError, activity
from safetrain._private import caches, counters
from safetrain.errors import SafeTrainWarning
from safetrain.memory import live_heap
from safetrain.runs import cleanup as cleanup_module
from safetrain.runs.cleanup import Freed, RunScope, cleanup, run_scope
from tests.memory.processes import MIB, run_python
from tests.zoo import reseed

X = np.ones((4, 2), "float32")


def tripled_gradient(closed_over=None):
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: (closed_over, 3 * upstream)[1]))


def gradient_of(function):
    x = tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return float(tape.gradient(y, x))


def use_custom_gradient(array):
    tf.function(tripled_gradient(array), autograph=False)(tf.constant(1.0))


def use_generator(array):
    list(tf.data.Dataset.from_generator(lambda: iter(array), output_signature=tf.TensorSpec((2,))))


def use_py_function(array):
    with tf.GradientTape():
        tf.py_function(lambda x: x + array, [X], "float32")


def use_default_graph(array):
    with tf.compat.v1.get_default_graph().as_default():
        tf.compat.v1.add_to_collection("data", array)
        tf.constant(array)


@pytest.mark.parametrize("run", [use_custom_gradient, use_generator, use_py_function, use_default_graph])
def test_what_an_ended_run_used_is_freed(run):
    tf.compat.v1.reset_default_graph()  # a data set that another test has kept would hold the present one
    array = X.copy()
    run(array)
    alive = weakref.ref(array)
    del array
    gc.collect()
    assert alive() is not None or run is use_generator  # newer versions free a generator by themselves
    cleanup()
    assert alive() is None


def test_a_fitted_model_is_freed_and_the_report_says_so():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Lambda(tripled_gradient())])
    model.compile("adam", "mse")
    model.fit(X, X, verbose=0)
    model.ballast = np.ones(64 * MIB, "uint8")
    alive, entries = weakref.ref(model.optimizer), len(counters.custom_gradients())
    with run_scope() as scope:
        del model
    assert alive() is None
    assert scope.freed.memory > 50 * MIB
    assert scope.freed.graphs > 0
    assert scope.freed.custom_gradients == entries - len(counters.custom_gradients()) > 0


def test_the_report_reads_as_a_sentence():
    assert str(Freed()) == "Freed 0 B."
    assert str(Freed(3 * MIB, 2, 1, 0, True)) == "Freed 3 MiB: 2 graphs, 1 custom gradient, the kernel cache."


def test_whatever_lives_on_still_works(tmp_path):
    @tf.function(input_signature=[tf.TensorSpec(())], autograph=False)
    def in_a_loop(x):
        return tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, tripled_gradient()(x)), (0, x))[1]

    module = tf.Module()
    module.in_a_loop = in_a_loop
    tf.saved_model.save(module, tmp_path / "saved")
    loaded = tf.saved_model.load(tmp_path / "saved")
    squared = tf.function(lambda x: tf.py_function(tf.square, [x], "float32"), autograph=False)
    squared(tf.constant(1.0))
    dataset = tf.data.Dataset.from_generator(lambda: range(3), output_signature=tf.TensorSpec((), "int64"))
    iterator = iter(dataset.map(lambda i: tf.numpy_function(np.negative, [i], "int64")))
    next(iterator)
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"])
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    loss = model.fit(X, X, verbose=0).history["loss"][0]
    with tf.Graph().as_default():
        session, doubled = tf.compat.v1.Session(), tf.numpy_function(lambda: 4, [], "int64")

    cleanup()
    cleanup()

    assert (gradient_of(in_a_loop), gradient_of(loaded.in_a_loop), gradient_of(squared)) == (9, 9, 2)
    assert (list(dataset.as_numpy_iterator()), int(next(iterator))) == ([0, 1, 2], -1)
    assert (int(lookup(["b"])[0]), session.run(doubled)) == (2, 4)
    assert model.fit(X, X, verbose=0).history["loss"][0] < loss
    model.save(tmp_path / "model.keras")
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "model.keras")(X), model.predict(X, verbose=0))


def test_an_open_tape_keeps_its_py_function_gradient():
    assert gradient_of(lambda x: (tf.py_function(tf.square, [x], "float32"), cleanup())[0]) == 2


def test_settings_and_random_streams_are_kept_where_clear_session_loses_them():
    def observe(between):
        reseed()
        keras.config.set_dtype_policy("mixed_bfloat16")
        noise = tf.function(lambda: tf.random.uniform(()), autograph=False)
        draws = [noise(), tf.random.uniform(()), keras.random.uniform(())]
        between()
        draws += [noise(), tf.random.uniform(()), keras.random.uniform(())]
        return list(map(float, draws)), keras.config.dtype_policy().name

    try:
        undisturbed, ours = observe(lambda: None), observe(cleanup)
        theirs = observe(lambda: keras.utils.clear_session(free_memory=False))
    finally:
        keras.config.set_dtype_policy("float32")
        tf.random.set_seed(None)
    assert ours == undisturbed
    assert theirs[0][3] == theirs[0][0]
    assert theirs[1] == "float32"


def test_the_default_graph_is_replaced_with_its_seed_unless_something_open_needs_it():
    use_default_graph(X)
    graph = counters.global_graph()
    graph.seed = 5
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        cleanup_module._reset_default_graph()
    with graph.as_default():
        cleanup_module._reset_default_graph()
    assert tf.compat.v1.get_default_graph() is graph
    cleanup_module._reset_default_graph()
    assert (counters.global_graph().get_operations(), counters.global_graph().seed) == ([], 5)
    tf.compat.v1.reset_default_graph()


def test_the_kernel_cache_is_freed():
    caches.clear_kernel_cache([])
    for seed in range(1, 300):
        tf.random.uniform((), seed=seed)
    before = live_heap()
    assert caches.clear_kernel_cache([])
    assert before - live_heap() > MIB


def test_cleanup_is_refused_during_a_fit_or_a_trace():
    with activity.running("fit"):
        with pytest.raises(SafeTrainError, match="a `fit` is under way"):
            cleanup()
        with pytest.raises(SafeTrainError, match="run_scope"), run_scope():
            pytest.fail("the run began")
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    with pytest.raises(SafeTrainError, match="a `fit` is under way"):
        model.fit(X, X, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=lambda logs: cleanup())])
    with pytest.raises(SafeTrainError, match=r"inside a tf\.function"):
        tf.function(cleanup, autograph=False)()


def test_cleanup_does_not_load_tensorflow():
    program = "import sys; from safetrain.runs.cleanup import cleanup; cleanup(); print('tensorflow' in sys.modules)"
    assert run_python("-c", program).stdout == "False\n"


@pytest.fixture
def cleanups(monkeypatch):
    """Count clean-ups instead of making them, for the tests of the scope alone."""
    calls = []
    monkeypatch.setattr(cleanup_module, "cleanup", lambda: calls.append(1))
    monkeypatch.setattr(RunScope, "_levels", {})
    return calls


@pytest.mark.parametrize("decorate", [run_scope, run_scope()], ids=["bare", "called"])
def test_run_scope_decorates_and_cleans_up_after_an_error_too(cleanups, decorate):
    divide = decorate(lambda a, b: a / b)
    assert divide(6, b=3) == 2
    with pytest.raises(ZeroDivisionError):
        divide(1, 0)
    assert len(cleanups) == 2


@pytest.mark.parametrize(("leaking_runs", "count"), [(30, 1), (15, 0)], ids=["steady", "warm-up"])
def test_run_scope_warns_once_when_memory_keeps_rising(cleanups, leaking_runs, count):
    kept = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SafeTrainWarning)
        for run in range(30):
            with run_scope():
                kept.append(np.ones(2 * MIB * (run < leaking_runs), "uint8"))
    messages = [str(warning.message) for warning in caught if warning.filename == __file__]
    assert len(messages) == count
    assert all("rises by 2" in message and "safetrain.isolated" in message for message in messages)


@pytest.mark.skipif(not counters.onednn_is_on(), reason="oneDNN is off on this CPU")
def test_new_widths_past_the_budget_stop_filling_onednns_cache(monkeypatch):
    def growth(widths):
        before = live_heap()
        for width in widths:

            @tf.function(autograph=False)
            def dense(x, kernel):
                y = tf.nn.relu(tf.nn.bias_add(x @ kernel, kernel[0]))
                caches.bound_fused_shapes(tf.compat.v1.get_default_graph(), None)
                return y

            assert dense(tf.ones((32, 400)), tf.ones((400, width)))[0, 0] == 401
        del dense
        gc.collect()
        return live_heap() - before

    monkeypatch.setattr(caches, "_fused_shapes", set())
    monkeypatch.setattr(caches, "_MAX_FUSED_SHAPES", 13)
    growth([700])
    assert growth(range(701, 713)) > max(4 * growth(range(713, 725)), MIB // 4)


class Sampler:
    def draw(self):
        return float(tf.random.uniform((), seed=7))


def test_an_eager_op_with_a_seed_of_its_own_goes_on_in_its_stream():
    trial = run_scope(lambda: Sampler().draw())
    assert len({trial() for _ in range(3)}) == 3
