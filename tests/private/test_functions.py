"""The private names behind a `tf.function`'s cache of traces, and the places that the cures stand in front of."""

import gc
import sys
import types
import weakref

import pytest
import tensorflow as tf

from safetrain._private import autograph, caches, counters, functions, graphs, intercepts, kernels

X = tf.constant([1.0, 2.0])


def options_of(function, *args):
    """Call a function, and return the options with which TensorFlow has looked for its trace."""
    seen = []

    def note(original, args, kwargs, options):
        seen.append(options)
        return original(args, kwargs, options)

    with intercepts.intercepted("a trace is looked for", note):
        function(*args)
    return seen[-1]


@pytest.mark.parametrize("place", [*intercepts.PLACES.values(), *kernels.RANDOM_OPS])
def test_each_place_is_found_and_left_as_it_was(place):
    owner, name = intercepts._find(place)
    before = vars(owner)[name]
    with intercepts.intercepted(place, print):
        assert vars(owner)[name] is not before
    assert vars(owner)[name] is before


def test_a_wrapper_that_another_has_covered_passes_calls_on():
    module = types.ModuleType("module")
    module.number = lambda: 1
    with intercepts.wrapped(module, "number", lambda original: original() + 1):
        ours = module.number
        module.number = lambda: ours() * 10
        assert module.number() == 20
    assert module.number() == 10


def test_a_call_finds_its_trace_until_that_is_forgotten():
    def body(x, scale):
        return x * scale

    function = tf.function(body)
    options = options_of(function, X, 2.0)
    call, other = (functions.key_of_call(options, (X, scale), {}) for scale in (2.0, 3.0))
    ((key, trace),) = functions.cached(options)
    assert functions.look_up(options, call) is trace and functions.look_up(options, other) is None
    assert [functions.serves(functions.without_captures(key), each) for each in (call, other)] == [True, False]
    assert functions.python_values(key) == (2.0,)
    assert functions.users_body(options) is body
    assert functions.notes_of(options) is functions.notes_of(function)
    assert functions.with_body(options, abs).python_function is abs
    functions.forget(options, key)
    assert functions.look_up(options, call) is None


def test_a_trace_for_a_dead_object_is_unreachable():
    thing = type("Thing", (), {})()
    ((key, _),) = functions.cached(options_of(tf.function(lambda _: X), thing))
    assert not functions.is_unreachable(key)
    del thing
    gc.collect()
    assert functions.is_unreachable(key)


def test_a_trace_apart_has_its_functions_attributes_and_enters_no_cache():
    options = options_of(tf.function(lambda x: x, jit_compile=True), X)
    trace = functions.trace_apart(lambda x: tf.cond(x > 0, lambda: x, lambda: -x), [tf.TensorSpec([])], like=options)
    assert functions.is_compiled(trace) and not functions.has_late_captures(trace)
    assert len(functions.definitions(trace)) == 3
    assert len(functions.cached(options)) == 1


def test_signatures_are_listed_only_for_a_saved_model(tmp_path):
    module = tf.Module()
    module.double = tf.function(lambda x: x * 2)
    signatures = [((tf.TensorSpec([2]),), {})]
    assert functions.listed_for_saving(signatures) == []
    with intercepts.intercepted("a function's traces are listed", lambda *_: functions.listed_for_saving(signatures)):
        tf.saved_model.save(module, str(tmp_path))
    assert tf.saved_model.load(str(tmp_path)).double(X).numpy().tolist() == [2, 4]


@pytest.mark.parametrize(("op", "more"), [("RandomUniform", {"dtype": 1}), ("RandomShuffle", {})])
def test_a_draw_without_a_kernel_is_the_first_of_its_stream(op, more):
    tf.random.set_seed(0)
    inputs, attributes = [tf.constant([2, 3, 1, 4, 5])], {"seed": 4, "seed2": 9, "T": tf.int32.as_datatype_enum, **more}
    runs = [kernels.run_once, kernels.run_once, kernels.run_cached, kernels.run_cached]
    first, again, cached, second = (run(op, 1, inputs, attributes)[0].numpy().tolist() for run in runs)
    assert first == again == cached != second
    assert len(kernels.input_names(op)) == 1
    assert kernels.has_run_ops() and not kernels.is_async() and counters.eager_context() is not None


def test_an_ops_function_can_be_given_another_runtime():
    owner, name = intercepts._find(kernels.RANDOM_OPS[0])
    uniform = kernels.with_own_execute(vars(owner)[name], lambda op, outputs, inputs, attributes: [(op, attributes)])
    op, attributes = uniform([2], tf.float32, seed=1, seed2=2)
    assert (op, attributes["seed2"]) == ("RandomUniform", 2)


def test_a_py_function_can_run_under_another_token():
    def move(original, *, token, **others):
        kernels.register_py_function("moved", function := kernels.take_py_function(token))
        assert function
        return original(token="moved", **others)

    with intercepts.intercepted("py_function", move), tf.GradientTape():
        assert tf.py_function(tf.square, [3.0], tf.float32) == 9
    assert b"moved" in caches.script_ops.tape_cache
    kernels.drop_py_function_tape("moved")
    assert b"moved" not in caches.script_ops.tape_cache


def test_a_gradient_lives_as_long_as_the_graphs_that_were_being_traced():
    halved = tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: upstream / 2))
    kept, before = [], set(counters.custom_gradients())

    def body(x):
        graphs.claim(tf.compat.v1.get_default_graph(), graphs.APART)
        assert len(graphs.open_graphs()) == 1 and graphs.is_inside(graphs.APART)
        y = halved(x)
        caches.hand_over_the_latest_gradient()
        caches.keep_with_the_present_graphs(thing := type("Thing", (), {})())
        kept.append(weakref.ref(thing))
        return y

    trace = tf.function(body, autograph=False).get_concrete_function(X)
    gc.collect()
    assert graphs.is_claimed(trace.graph, graphs.APART) and not graphs.has_only_own_gradients(trace.graph)
    assert kept[0]() and set(counters.custom_gradients()) - before
    del trace
    gc.collect(), gc.collect()
    assert not kept[0]() and not set(counters.custom_gradients()) - before


def test_the_ops_that_hold_something_outside_their_graph():
    tf.random.set_seed(0)
    trace = tf.function(lambda: tf.numpy_function(abs, [tf.random.normal([])], tf.float32)).get_concrete_function()
    ops = trace.graph.get_operations()
    assert [op.type for op in ops if caches.is_seeded(op)] == ["RandomStandardNormal"]
    assert [op.type for op in ops if caches.calls_python(op)] == ["PyFunc"]
    assert graphs.has_only_own_gradients(trace.graph)


def test_converted_code_makes_its_calls_through_autograph():
    callers = []

    @tf.autograph.experimental.do_not_convert
    def note():
        callers.append(autograph.is_its_own(sys._getframe(1)))

    tf.function(lambda: note())()
    assert callers == [True] and not autograph.is_its_own(sys._getframe())
