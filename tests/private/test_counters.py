"""One test for each private name of TensorFlow that the counters and the hooks rely on."""

import copy
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from safetrain._private import counters, hooks


@pytest.fixture
def listener():
    heard = mock.create_autospec(hooks.Listener, instance=True)
    installed = hooks.Hooks(heard)
    yield heard
    installed.remove()


@pytest.fixture
def global_seed():
    tf.random.set_seed(11)
    yield 11
    tf.random.set_seed(None)


@tf.custom_gradient
def clipped(x):
    return tf.identity(x), lambda upstream: upstream


@pytest.mark.parametrize("name", counters._CLASSES)
def test_each_class_is_where_we_look(name):
    tf.data.Dataset.range(1).cache().repeat().take(1)  # their modules load on first use
    assert counters.tf_class(name).__name__ == name


def test_a_trace_enters_the_function_library_and_its_cache_with_its_arguments(listener):
    function = tf.function(lambda x, scale: x * scale, autograph=False)
    function(tf.ones(3), 2.0)
    cache = counters.trace_cache(function)
    (trace,) = counters.traces(cache)
    assert counters.arguments(trace) == {"x": tf.TensorSpec([3], name="x"), "scale": 2.0}
    assert counters.function_count() > 0
    listener.traced.assert_called_once_with(trace, cache, function.python_function)
    listener.called.assert_called_once_with("<lambda>")


def test_a_traced_custom_gradient_enters_the_registry(listener):
    before = set(counters.custom_gradients())
    tf.function(lambda x: clipped(x), autograph=False).get_concrete_function(tf.ones(()))
    assert len(set(counters.custom_gradients()) - before) == 1
    assert listener.registered_gradient.call_args.args[0].__name__ == "clipped"


def test_a_py_function_under_a_tape_leaves_itself_and_a_tape(listener):
    before = len(counters.py_functions())
    with tf.GradientTape():
        tf.py_function(tf.identity, [tf.ones(())], tf.float32)
    assert len(counters.py_functions()) == before + 2
    listener.wrapped_py_function.assert_called_once_with(True)


def test_ops_of_the_default_graph_are_counted_with_their_constants(listener):
    graph = tf.compat.v1.get_default_graph()
    before = counters.default_graph_ops()
    with graph.as_default():
        op = tf.constant(np.ones((5, 5), "float64")).op
    assert counters.default_graph_ops() == before + 1
    assert counters.constant_bytes(op) == 200
    listener.added_op.assert_called_once_with(graph, op)


def test_an_eager_draw_takes_the_next_seed(global_seed, listener):
    replay = copy.copy(counters.seed_source())
    tf.random.uniform(())
    counters.next_op_seed(replay)
    assert counters.global_seed() == global_seed
    assert replay.getstate() == counters.seed_source().getstate()
    listener.seeded.assert_called_once_with(None)


def test_clearing_the_kernel_cache_is_heard(listener):
    counters.loaded("eager.context").context().clear_kernel_cache()
    tf.random.set_seed(None)
    assert listener.cleared_kernels.call_count == 2


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda data: data.cache().repeat(), [(4, True)]),
        (lambda data: data.repeat().cache().prefetch(1), [(counters.ENDLESS, False)]),
        (lambda data: data.repeat().filter(lambda x: x > 0).cache(), [(counters.ENDLESS, False)]),
        (lambda data: data.repeat().filter(lambda x: x > 0).take(9).cache(), [(None, False)]),
        (lambda data: data.repeat().cache("on-disk"), []),
    ],
)
def test_caches_in_memory_are_found_with_their_lengths(build, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    caches = counters.memory_caches(iter(build(tf.data.Dataset.range(4))))
    assert [(cache.length, cache.repeated) for cache in caches] == expected


@pytest.mark.skipif(not counters.onednn_is_on(), reason="without oneDNN there is no pool")
def test_the_pool_counts_a_large_tensor_when_onednn_is_on():
    tensor = tf.ones(2**22) * 2
    size, (now, peak) = counters.tensor_bytes(tensor), counters.tensor_pool()
    del tensor
    assert size <= now - counters.tensor_pool()[0] < 2 * size  # the pool may give it a larger piece that was free
    assert peak >= now


def test_a_graph_holds_its_variables_by_handles_that_know_their_size():
    variable = tf.Variable(tf.ones((3, 4), tf.float64))
    graph = tf.function(lambda: variable + 1, autograph=False).get_concrete_function().graph
    (handle,) = counters.held_by_graph(graph)
    assert handle is counters.variable_handle(variable)
    assert counters.tensor_bytes(handle) == 96


def test_a_compiled_function_inside_a_plain_one_is_heard(listener, monkeypatch):
    monkeypatch.setattr(hooks, "_FASTEST_COMPILE", 0)
    inner = tf.function(lambda x, n: x[:n], jit_compile=True, autograph=False)

    @tf.function(autograph=False)
    def outer(x, n):
        return inner(x, n)

    outer(tf.ones(5), tf.constant(2))
    listener.compiled.assert_called_once_with("outer", mock.ANY, ((5,), 2))


@pytest.mark.parametrize(
    "multiply",
    [
        lambda: tf.ones((2, 2, 2)) @ tf.ones((2, 2, 2)),
        lambda: tf.nn.conv2d(tf.ones((1, 2, 2, 1)), tf.ones((1, 1, 1, 1)), 1, "SAME"),
        lambda: tf.function(lambda x: x @ x, autograph=False).get_concrete_function(tf.ones((2, 2))),
    ],
)
def test_a_matrix_op_is_heard(multiply, listener):
    multiply()
    listener.multiplied.assert_called_once()


def test_tapes_sessions_and_iterators_are_heard(listener):
    x = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = x * x
    tape.gradient(y, x)
    next(iter(tf.data.Dataset.range(1)))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(tf.ones(()))
    assert listener.used_tape.call_args_list == [mock.call(tape)] * 2
    assert listener.stepped.call_count == 2


def test_the_buffers_behind_an_iterator_are_found(tmp_path):
    dataset = tf.data.Dataset.range(50).cache().shuffle(80).cache(str(tmp_path / "file")).repeat().shuffle(7).batch(2)
    found = counters.buffers(counters.dataset_of(iter(dataset)))
    assert [(each.kind, each.length) for each in found] == [("cache", 50), ("shuffle", 50), ("shuffle", 7)]
