"""One test for each private name that the trainer leans on, so that an upgrade breaks a named test."""

import contextlib
import gc
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

from safetrain._private import autograph, caches, counters, datasets, distribution, graphs, models, scopes
from safetrain.data.buffers import Buffers
from safetrain.tracing.building import built_eagerly
from tests.zoo import heap_mib, linear


def concrete(function, *specs, **options):
    return tf.function(function, autograph=False, **options).get_concrete_function(*specs)


SCALAR = tf.TensorSpec([])


@pytest.mark.parametrize("most", [None, 3])
def test_most_turns(most):
    graph = concrete(lambda x: tf.while_loop(lambda x: x < 9, lambda x: [x + 1], [x], maximum_iterations=most), SCALAR)
    assert [graphs.most_turns(op) for op in graph.graph.get_operations() if graphs.is_control_flow(op)] == [most]


def test_custom_gradient_functions():
    graph = concrete(tf.custom_gradient(lambda x: (x + 1, tf.negative)), SCALAR).graph
    assert graphs.custom_gradient_functions(graph) == [tf.negative]


def test_call_flat():
    offset = tf.Variable(2.0)
    assert graphs.call_flat(concrete(lambda x: [x + offset], SCALAR), [tf.constant(1.0)]) == [3]


def test_adopt_shares_an_aligned_array_and_takes_text():
    array = Buffers().empty((4,), np.dtype("float32"))
    tensor = graphs.adopt(array)
    array[:] = 7
    assert tensor.numpy().tolist() == [7] * 4
    assert graphs.adopt(np.array([], object), tf.string).dtype == tf.string


def test_inner_graphs_and_compiled_calls():
    inner = tf.function(tf.sin, jit_compile=True)
    ops = list(graphs.all_ops(concrete(lambda x: tf.cond(x > 0, lambda: inner(x), lambda: x), SCALAR).graph))
    assert "Sin" in {op.type for op in ops}
    assert [op.type for op in ops if graphs.is_compiled_call(op)] == ["PartitionedCall"]
    assert graphs.asks_for_xla(inner) and not graphs.asks_for_xla(tf.function(tf.sin))


def test_body_of_a_method():
    class Owner:
        @tf.function
        def method(self):
            pass

    owner = Owner()
    assert graphs.is_traced(owner.method) and graphs.body_of(owner.method).__self__ is owner


def test_a_schedule_and_a_metrics_direction():
    schedule = keras.optimizers.schedules.CosineDecay(1.0, 9)
    assert [models.schedule_of(keras.optimizers.SGD(rate)) for rate in (schedule, 0.1)] == [schedule, None]
    assert (
        models.is_higher_better(keras.metrics.AUC())
        and models.is_higher_better(keras.metrics.MeanSquaredError()) is False
    )


@pytest.mark.parametrize(("eagerly", "runs"), [(True, 1), (False, 2)])
def test_compiled_parts_built_eagerly_spare_a_trace(eagerly, runs):
    model, seen = linear(metrics=["mae"]), []
    model.optimizer = keras.optimizers.Adam()

    def step(x):
        seen.append(None)
        return model.train_step((x, x[:, :1]))

    with built_eagerly([model]) if eagerly else contextlib.nullcontext():
        logs = concrete(step, tf.TensorSpec((2, 5)))(tf.ones((2, 5)))
    assert len(seen) == runs and logs["mae"] > 0 and model.optimizer.iterations == 1
    assert "build" not in vars(model.optimizer)


def test_config_of_a_loss():
    assert models.config_of(keras.losses.Huber(2.0))["delta"] == 2


def test_copy_op_takes_new_inputs_and_the_functions_that_the_op_calls():
    function = concrete(lambda x: tf.switch_case(tf.cast(x, tf.int32), [lambda: x + 1, lambda: x * 5]), SCALAR)
    (case,) = [op for op in function.graph.get_operations() if op.type.endswith("Case")]
    assert concrete(lambda x: graphs.copy_op(case, [tf.constant(1), x]), SCALAR)(2.0) == [10]


def test_inner_graph():
    function = concrete(lambda x: tf.cond(x > 0, lambda: tf.sin(x), lambda: x), SCALAR)
    (branches,) = filter(graphs.is_control_flow, function.graph.get_operations())
    assert "Sin" in [op.type for op in graphs.inner_graph(branches, "then_branch").get_operations()]


@pytest.mark.parametrize("watched", [False, True])
def test_is_differentiated_call(watched):
    def body(x):
        with tf.GradientTape() as tape:
            tape.watch([x] * watched)
            y = tf.function(lambda x: tf.sin(x) * x)(x)
        return tape.gradient(y, x)

    assert any(map(graphs.is_differentiated_call, concrete(body, SCALAR).graph.get_operations())) == watched


def test_is_taping():
    with tf.GradientTape():
        assert graphs.is_taping()
    assert not graphs.is_taping()


def test_captured_and_written_variables():
    variables, sizes = [tf.Variable(float(number)) for number in range(9)], []

    def body():
        variables[0].assign(sum(variables[:0:-1]))
        sizes.append(graphs.captured_bytes(tf.compat.v1.get_default_graph()))

    function = concrete(body)
    assert [int(variable) for variable in graphs.captured_variables(function)] == list(range(8, -1, -1))
    assert [int(variable) for variable in graphs.written_variables(function)] == [0] and sizes == [36]


def test_may_write():
    variable = tf.Variable(1.0)
    ops = concrete(lambda: variable.assign(variable + tf.random.normal([]))).graph.get_operations()
    assert [op.type for op in ops if graphs.may_write(op)] == ["AssignVariableOp"]


def test_unoptimized_calls_run_the_ops_as_they_were_written():
    function = concrete(lambda x: tf.math.log(1 + x), SCALAR)  # the optimizer makes this a log1p
    with graphs.unoptimized():
        assert function(tf.constant(1e-10)) == 0
    assert function(tf.constant(1e-10)) > 0


def test_custom_gradient_entries():
    function = concrete(tf.custom_gradient(lambda x: (x, lambda upstream: upstream)), SCALAR)
    (op,) = filter(graphs.custom_gradient_name, function.graph.get_operations())
    graphs.drop_gradients([graphs.custom_gradient_name(op)])
    with pytest.raises(LookupError), tf.GradientTape() as tape:
        tape.watch(x := tf.constant(1.0))
        tape.gradient(function(x), x)


@pytest.mark.parametrize("enabled", [False, True])
def test_xla_control_flow(enabled):
    def body(x):
        with graphs.xla_control_flow(enabled):
            return tf.gradients(tf.cond(x > 0, lambda: tf.exp(tf.sin(x)), lambda: x), x)

    assert any("Optional" in op.type for op in graphs.all_ops(concrete(body, SCALAR).graph)) != enabled


def test_with_autograph():
    def magnitude(x):
        return x if x > 0 else -x

    assert concrete(graphs.with_autograph(lambda x: magnitude(x)), SCALAR)(-2.0) == 2


def test_default_summary_writer():
    with (writer := tf.summary.create_file_writer("logs")).as_default():
        assert graphs.default_summary_writer() is writer
    assert graphs.default_summary_writer() is None


def test_draws_statefully():
    ops = concrete(lambda: (tf.random.uniform([]), tf.random.stateless_uniform([], [1, 2]))).graph.get_operations()
    assert [op.type for op in ops if graphs.draws_statefully(op)] == ["RandomUniform"]


def test_a_models_layers_and_weights():
    model = linear(metrics=["mae"])
    dense = model.layers[0]
    dense.trainable = False
    assert {model, dense} <= set(models.all_layers(model)) and models.own_weights(dense)[0] is dense.kernel


def test_is_building_and_is_vectorised():
    seen = []

    def body():
        graph = tf.compat.v1.get_default_graph()

        def look(x=0.0):
            seen.append((graphs.is_building(graph), graphs.is_vectorised()))
            return x

        tf.cond(tf.constant(True), look, lambda: 1.0)
        tf.function(look)()
        tf.vectorized_map(look, tf.ones(2))

    concrete(body)
    assert seen[:2] == [(True, False), (False, False)] and seen[-1] == (False, True)


def test_the_global_seed_generator():
    before = models.global_seed_generator().state.numpy()
    keras.random.normal(())
    assert (models.global_seed_generator().state.numpy() != before).any()


def test_what_callbacks_keep_privately():
    made = [callbacks.ModelCheckpoint("a.keras"), callbacks.TensorBoard("logs"), callbacks.SwapEMAWeights()]
    assert all(
        hasattr(callback, name) for callback in made for name in models.REMEMBERED_PRIVATELY[type(callback).__name__]
    )
    assert not models.is_profiling(made[1])


def test_a_pipelines_stages():
    source = tf.data.Dataset.from_tensor_slices(np.arange(4))
    stages = list(datasets.stages(source.shuffle(2, seed=1).map(tf.square).batch(3)))
    assert [datasets.kind(stage) for stage in stages] == ["Batch", "Map", "Shuffle", "TensorSlice"]
    assert [[t.numpy().tolist() for t in datasets.defining_tensors(s)] for s in stages] == [[3], [], [], [[0, 1, 2, 3]]]
    assert "Square" in {op.type for op in datasets.functions(stages[1])[0].graph.get_operations()}
    tf.random.set_seed(None)
    assert any(datasets.seeds(stages[2])) and not any(datasets.seeds(source.shuffle(2)))


def test_a_readers_files():
    records = tf.data.TFRecordDataset(["a", "b"])
    assert datasets.plain_record_files(records.skip(1), 9) == ["a", "b"]
    assert list(datasets.file_names(records).as_numpy_iterator()) == [b"a", b"b"]


def test_what_a_strategy_owns():
    strategy, dataset = tf.distribute.MirroredStrategy(["CPU:0"]), tf.data.Dataset.range(4).batch(2)
    with strategy.scope():
        model = linear()
    assert (
        distribution.strategy_of_model(model) is distribution.strategy_of_variable(model.weights[0].value) is strategy
    )
    assert distribution.place_among_workers(strategy) == (0, 1)
    assert list(map(list, distribution.original_dataset(strategy.experimental_distribute_dataset(dataset)))) == [
        [0, 1],
        [2, 3],
    ]


def test_as_on_one_device_reaches_optimizers_and_losses_and_is_undone():
    weight, total = keras.Variable(0.0), keras.losses.MeanAbsoluteError(reduction="sum")

    def effects():
        weight.assign(0.0)
        keras.optimizers.SGD(1.0).apply([tf.constant(1.0)], [weight])
        return float(weight), float(total(np.zeros((2, 1)), np.ones((2, 1))))

    with distribution.as_on_one_device(lambda gradients: [3 * each for each in gradients], lambda loss: 5 * loss):
        assert effects() == (-3, 10)
    assert effects() == (-1, 2)


def test_the_ops_of_inner_graphs_and_what_a_graph_captures():
    used, unused = tf.Variable(1.0), tf.Variable(2.0)

    def body(x):
        scaled = x * used
        assert graphs.depends_on(scaled, [used])
        assert not graphs.depends_on(x + 1, [used])
        return tf.cond(x > 0, lambda: tf.sin(scaled), lambda: x)

    graph = concrete(body, SCALAR).graph
    [branching] = filter(graphs.is_control_flow, graph.get_operations())
    assert len(graphs.inner_graphs(branching)) == 2
    assert graphs.is_among(used, graphs.captured_handles(graph))
    assert not graphs.is_among(unused, graphs.captured_handles(graph))
    assert graphs.local_copies(used)[0] is used


@pytest.mark.parametrize(
    "misuse", [lambda x: x.numpy(), bool, np.asarray, list], ids=["numpy", "bool", "array", "list"]
)
def test_errors_that_mean_a_traced_tensor_has_no_value(misuse):
    with pytest.raises((AttributeError, TypeError, NotImplementedError)) as caught:
        concrete(lambda x: misuse(x), tf.TensorSpec([None]))
    assert graphs.wanted_a_value(caught.value)
    assert not graphs.made_variables_again(caught.value)


def test_the_error_for_variables_that_are_made_on_every_call():
    with pytest.raises(ValueError, match="Variable") as caught:
        concrete(lambda x: x * tf.Variable(1.0), SCALAR)
    assert graphs.made_variables_again(caught.value)


def test_a_variable_made_eagerly_within_a_trace_costs_no_second_trace():
    made = []

    def body(x):
        assert caches.inside_a_graph()
        with graphs.eagerly():
            made.append(tf.Variable(3.0))
        return x * made[0]

    assert concrete(body, SCALAR)(2.0) == 6
    assert len(made) == 1
    assert not caches.inside_a_graph()


def test_variables_made_outside_the_trace_belong_to_the_strategy():
    strategy, made = tf.distribute.MirroredStrategy(["CPU:0"]), []
    concrete(lambda: made.append(distribution.outside_the_trace(strategy, lambda: tf.Variable(3.0))))
    assert (made[0].numpy(), distribution.strategy_of_variable(made[0])) == (3, strategy)


def test_what_belongs_to_a_model():
    model = linear(metrics=["mae"])
    assert counters.belongs_to_a_model(type(model.optimizer))
    assert not counters.belongs_to_a_model(dict)


def test_saving_makes_no_optimizer_once_it_finds_its_cache(monkeypatch, tmp_path):
    model = linear()
    model.save_weights(tmp_path / "first.weights.h5")
    models.let_saving_find_its_cache()
    monkeypatch.setattr(keras.Optimizer, "__init__", None)
    model.save_weights(tmp_path / "second.weights.h5")
    assert (tmp_path / "second.weights.h5").exists()


def test_a_pipelines_inputs_and_order():
    numbers = tf.data.Dataset.range(3)
    racing = numbers.map(tf.square, num_parallel_calls=2, deterministic=False)
    assert datasets.inputs(racing) == [numbers]
    assert datasets.is_unordered(racing)
    assert not datasets.is_unordered(numbers.map(tf.square, num_parallel_calls=2))


def test_a_patch_ends_with_its_last_holder_and_a_mark_reaches_inner_graphs():
    events = []

    def install():
        events.append("on")
        return lambda: events.append("off")

    with scopes.patched("key", install), scopes.patched("key", install), scopes.marked("key", "marked"):
        concrete(lambda: events.append(scopes.mark("key")))
    assert (events, scopes.mark("key")) == (["on", "marked", "off"], None)


def test_a_custom_gradient_lives_as_long_as_the_graph_that_it_is_handed_to():
    before = set(counters.gradient_registry())
    function = concrete(lambda x: tf.custom_gradient(lambda x: (x * 2, lambda dy: dy))(x), SCALAR)
    [name] = set(counters.gradient_registry()) - before
    caches.hand_over_gradients(caches.live_graphs())
    gc.collect()
    caches.drop_dead_gradients()
    assert name in counters.gradient_registry()
    del function
    gc.collect()
    assert caches.drop_dead_gradients() >= 1
    assert name not in counters.gradient_registry()


def test_a_py_function_lives_as_long_as_the_graph_that_it_is_handed_to():
    function = concrete(lambda x: tf.numpy_function(lambda value: value + 1, [x], tf.float32), SCALAR)
    caches.hand_over_py_functions(caches.live_graphs())
    gc.collect()
    count = caches.py_function_count()
    assert function(1.0) == 2
    del function
    gc.collect()
    assert caches.py_function_count() == count - 1


def test_clearing_the_scalar_cache_frees_the_tensors_of_python_numbers():
    start = heap_mib()
    for number in range(20_000):
        tf.constant(number + 0.5)
    grown = heap_mib() - start
    caches.clear_scalar_cache()
    assert heap_mib() - start < grown / 2


def test_a_converted_copy_leads_back_to_its_function():
    found = []

    def function():
        return sum(each for each in (1, 2))

    def hook(frame, event, _):
        if event == "call" and autograph.is_generated(frame.f_code):
            found.append(autograph.original(frame))

    converted, earlier = graphs.with_autograph(function), sys.getprofile()
    sys.setprofile(hook)
    try:
        converted()
    finally:
        sys.setprofile(earlier)
    assert set(found) == {function, None}
    assert not autograph.is_generated(function.__code__)


def test_an_iterator_can_be_cancelled_while_it_is_awaited():
    iterator = iter(tf.data.Dataset.range(2**40).map(tf.abs).filter(lambda number: number < 0))
    threading.Timer(0.1, datasets.cancel, [iterator]).start()
    with pytest.raises((tf.errors.CancelledError, StopIteration)):
        next(iterator)
