"""Programs whose results a careless cure would change. Run as a script, this prints them all as JSON."""

import contextlib
import dataclasses
import functools
import gc
import io
import json
import math
import random
import sys
import tempfile
import threading
import weakref

import keras
import numpy as np
import tensorflow as tf

PROGRAMS, ROUNDED = {}, set()
MANY = 300  # more seeded draws than a healthy script makes
RATES = [0.1 * 0.9**n for n in range(10)]


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def rounded(function):
    """A program whose last digits may differ, since another kernel does the same sum."""
    ROUNDED.add(function.__name__)
    return program(function)


def warm():
    tf.random.set_seed(3)
    for _ in range(MANY):
        tf.random.uniform([1])


def mlp(width=8, **dense):
    layers = [keras.Input((4,)), keras.layers.Dense(width, "relu", **dense), keras.layers.Dense(1)]
    return keras.Sequential(layers)


def rows(count=16):
    return tf.constant(np.random.default_rng(0).normal(size=(count, 4)), tf.float32)


# Seeded draws


@program
def every_kind_of_draw():
    warm()
    draws = [
        lambda: tf.random.uniform([3], -2, 5),
        lambda: tf.random.uniform([3], dtype=tf.float64),
        lambda: tf.cast(tf.random.uniform([3], dtype=tf.float16), tf.float32),
        lambda: tf.cast(tf.random.normal([3], dtype=tf.bfloat16), tf.float32),
        lambda: tf.random.uniform([3], 2, 1000, tf.int32),
        lambda: tf.random.uniform([3], 2, 2**40, tf.int64),
        lambda: tf.random.normal([2, 3], 1.0, 2.0),
        lambda: tf.random.normal([70_000])[-3:],
        lambda: tf.random.normal([0]),
        lambda: tf.random.truncated_normal([5]),
        lambda: tf.random.truncated_normal([70_000], dtype=tf.float64)[-3:],
        lambda: tf.random.categorical([[0.0, 1.0, 0.5]], 6),
        lambda: tf.random.shuffle(tf.range(7)),
        lambda: tf.strings.length(tf.random.shuffle(["a", "bb", "ccc"])),
        lambda: tf.random.gamma([3], [0.5, 2.0]),
        lambda: tf.random.poisson([3], 4.0),
        lambda: tf.nn.dropout(tf.ones(8), 0.5),
        lambda: tf.image.random_crop(tf.reshape(tf.range(48.0), (4, 4, 3)), (2, 2, 3)),
        lambda: tf.image.random_flip_left_right(tf.reshape(tf.range(12.0), (2, 2, 3))),
        lambda: tf.image.sample_distorted_bounding_box([40, 40, 3], [[[0.0, 0.0, 1.0, 1.0]]], seed=5)[:2],
        lambda: tf.random.log_uniform_candidate_sampler([[1]], 1, 4, True, 50, seed=2)[0],
    ]
    return [draw() for _ in range(3) for draw in draws]


@program
def a_seed_of_its_own_goes_on_in_its_stream():
    warm()
    draws = [
        lambda seed: tf.random.uniform([seed % 5 + 1], seed=seed),
        lambda seed: tf.random.truncated_normal([3], seed=seed),
        lambda seed: tf.random.shuffle(tf.range(seed % 3 + 5), seed=seed),
        lambda seed: tf.random.shuffle(tf.range(5000), seed=seed)[:4],
        lambda seed: tf.random.categorical([[0.0, 1.0]], 4, seed=seed),
        lambda seed: tf.random.gamma([2], 1.5, seed=seed),
    ]
    return [draw(seed) for _ in range(3) for seed in range(1, 8) for draw in draws]


@program
def an_op_seed_without_a_global_one():
    tf.random.set_seed(None)
    return [tf.random.normal([2], seed=seed) for _ in range(2) for seed in range(MANY + 20)]


@program
def set_seed_again_starts_the_same_draws():
    return [[warm(), tf.random.normal([2]), tf.random.normal([2], seed=1)][1:] for _ in range(2)]


@program
def a_traced_draw_goes_on_beside_eager_ones():
    warm()
    traced, found = tf.function(lambda: tf.random.uniform([2])), []
    for _ in range(5):
        found += [traced(), *(tf.random.uniform([1]) for _ in range(50))]
    return found


@program
def gradients_through_draws():
    warm()
    mean, alpha = tf.Variable([1.0, 2.0]), tf.Variable(1.5)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.random.normal([2], mean, mean) ** 2) + tf.reduce_sum(tf.random.gamma([3], alpha))
    return tape.gradient(loss, [mean, alpha])


@program
def a_bad_draw_raises_as_ever():
    warm()
    bad = [
        lambda: tf.random.uniform([-1]),
        lambda: tf.random.uniform([2], 5, 1, tf.int32),
        lambda: tf.random.categorical([1.0], 2),
        lambda: tf.random.normal([2], dtype=tf.int32),
    ]
    return [*map(error_of, bad), tf.random.normal([2])]


def error_of(function):
    try:
        return function()
    except Exception as error:
        return type(error).__name__


# py_function


@program
def py_functions_keep_their_own_gradients():
    x = tf.Variable(2.0)
    with tf.GradientTape(persistent=True) as tape:
        powers = [tf.py_function(lambda v, n=n: v**n, [x], tf.float32) for n in range(1, 6)]
    others = [tf.py_function(lambda v, n=n: v + n, [x], tf.float32) for n in range(9)]
    gc.collect()
    return others, [tape.gradient(power, x) for power in reversed(powers)]


@program
def nested_py_functions_and_threads():
    def outer(v):
        return tf.py_function(lambda w: w * 3, [v + 1], tf.float32) + tf.numpy_function(np.square, [v], tf.float32)

    found = {}

    def work(n):
        found[n] = [tf.py_function(lambda v: outer(v) + n, [float(k)], tf.float32) for k in range(30)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
    for act in ("start", "join"):
        for thread in threads:
            getattr(thread, act)()
    return [found[n] for n in range(3)], error_of(lambda: tf.py_function(lambda: 1 / 0, [], tf.float32))


@program
def data_sets_outlive_what_made_them():
    def make(n):
        counted = tf.data.Dataset.from_generator(lambda: range(n), output_signature=tf.TensorSpec((), tf.int32))
        return counted.map(lambda v: tf.py_function(lambda w: w * n, [v], tf.int32))

    gc.disable()  # without the patch, some of these work only until Python happens to collect
    kept = [iter(make(3)), make(4).as_numpy_iterator(), make(2).concatenate(make(3))]
    kept.append(tf.data.Dataset.from_tensor_slices([make(2), make(3)]).flat_map(lambda each: each))
    kept.append(tf.data.Dataset.sample_from_datasets([make(2), make(3)], seed=1))
    kept.append(tf.data.Dataset.range(2).flat_map(lambda _: make(3)))
    kept.append(tf.data.Dataset.from_tensors(make(2)).interleave(lambda each: each))
    kept.append(tf.data.Dataset.zip(make(2), make(3)).cache())
    if "safetrain" in sys.modules:
        gc.collect()
    found = [list(each) for each in kept]
    gc.enable()
    return found


# Custom gradients


@program
def a_custom_gradient_outlives_its_definition():
    def make(factor):
        @tf.custom_gradient
        def scaled(v):
            return tf.identity(v), lambda upstream: upstream * factor

        inner = tf.function(lambda v: scaled(v) * 2)
        return tf.function(lambda v: tf.cond(v > 0, lambda: inner(v), lambda: scaled(v))).get_concrete_function(x)

    x = tf.constant(1.0)
    kept = [make(factor) for factor in (3.0, 5.0)]
    gc.collect()
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        results = [function(x) for function in kept]
    del kept
    gc.collect()
    return [tape.gradient(result, x) for result in results]


# Varying numbers


@program
def a_float_keeps_all_its_digits():
    wide = tf.function(lambda x, rate: x * rate + (1 - rate) ** 3 / 7)
    return [wide(tf.constant(1.0, dtype), rate) for dtype in (tf.float64, tf.float32, tf.float16) for rate in RATES]


@program
def a_penalty_that_is_annealed():
    model, optimizer, x = mlp(), keras.optimizers.Adam(), rows()

    @tf.function
    def step(x, penalty):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(y := model(x)) + penalty * tf.abs(y))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return [step(x, rate) for rate in RATES], model.get_weights()


BODIES = {
    "branch": lambda x, n: x + 1 if n % 4 == 3 else x * n,
    "late_branch": lambda x, n: x * n if n < 8 else -x,
    "math": lambda x, n: x * math.exp(-n / 3),
    "numpy": lambda x, n: x * np.float32(np.cos(n)),
    "text": lambda x, n: tf.strings.length(f"{n * 37}"),
    "kind": lambda x, n: x * n + (type(n) is int) + 2 * isinstance(n, int) + 4 * tf.is_tensor(n),
    "range": lambda x, n: sum(x * k for k in range(n)),
    "shape": lambda x, n: tf.ones([n]) + tf.zeros(n),
    "static_shape": lambda x, n: x * tf.range(n).shape[0],
    "index": lambda x, n: x * [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9][n],
    "slice": lambda x, n: tf.range(20.0)[:n],
    "lookup": lambda x, n: x * {9: 100}.get(n, 1),
    "member": lambda x, n: x * n * (2 if n in (8, 10) else 1),
    "least": lambda x, n: x * min(1.0, n / 9) * max(n, 7),
    "by_zero": lambda x, n: x * (1 / (n - 9)),
    "large": lambda x, n: tf.constant(n**9) + 1,
    "returned": lambda x, n: (x, n, n / 2),
    "in_a_list": lambda x, n: x * tf.constant([n, 2.0]),
    "dropout_rate": lambda x, n: tf.nn.experimental.stateless_dropout(tf.ones(9), n / 10, [1, 2]),
    "axis": lambda x, n: tf.reduce_sum(tf.ones((2, 3, 4)), axis=n % 3),
    "top_k": lambda x, n: tf.math.top_k(tf.range(20.0), n).values,
    "keras_ops": lambda x, n: keras.ops.multiply(x, n / 3) + keras.ops.power(2.0, n),
    "leaky": lambda x, n: tf.nn.leaky_relu(-x, n / 10),
    "identity": lambda x, n: x * n * (2 if n is NINE else 1),
    "negative_zero": lambda x, n: 1 / (x * ((8 - n) * 0.0)),
}
NINE = 9


def with_rising_numbers(body):
    function = tf.function(body)
    return [error_of(functools.partial(function, tf.constant([1.0, 2.0]), n)) for n in [*range(1, 13), 9, 3]]


for name, body in BODIES.items():
    PROGRAMS[f"a_number_in_{name}"] = functools.partial(with_rising_numbers, body)


@program
def a_body_that_prints_counts_or_draws():
    counts, seen = {"traces": 0}, []

    def prints(x, rate):
        print("tracing", rate)
        return x * rate

    def counts_up(x, rate):
        counts["traces"] += 1
        return x * rate * counts["traces"]

    def appends(x, rate):
        seen.append(1)
        return x * rate

    def prints_later(x, rate):
        if rate < 0.05:
            print("small")
        return x * rate

    bodies = [prints, counts_up, appends, prints_later]
    bodies += [lambda x, rate: x * rate * random.random(), lambda x, rate: x * rate * np.random.rand()]
    bodies += [lambda x, rate: rate * tf.random.uniform([2]), lambda x, rate: tf.random.normal([2], seed=1) * rate]
    return [[each(tf.ones(2), rate) for rate in RATES * 2] for each in map(tf.function, bodies)], counts, seen


@rounded
def a_setting_that_changes_between_calls():
    @dataclasses.dataclass
    class Settings:
        scale: float = 1.0

    settings, table, model, found = Settings(), np.ones(2, "float32"), mlp(), []
    function = tf.function(lambda x, rate: model(x) * rate * settings.scale * table)
    changes = {
        7: lambda: setattr(settings, "scale", 3.0),
        14: lambda: table.fill(2),
        21: lambda: setattr(model.layers[0], "activation", keras.activations.tanh),
    }
    for n in [*range(28), 5, 12, 20]:
        changes.pop(n, lambda: None)()
        found.append(function(rows(2), n / 10))
    return found


@program
def layers_frozen_between_calls():
    model, x = mlp(), rows()

    @tf.function
    def step(rate):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        for variable, gradient in zip(model.trainable_variables, tape.gradient(loss, model.trainable_variables)):
            variable.assign_sub(rate * gradient)

    for n, rate in enumerate(RATES):
        model.layers[0].trainable = n < 7
        step(rate)
    return model.get_weights()


@program
def a_general_trace_under_a_tape():
    weight = tf.Variable([1.0, 2.0])
    function, found = tf.function(lambda x, rate: tf.reduce_sum(weight * x**2 * rate)), []
    for rate in RATES:
        x = tf.constant([3.0, 4.0])
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = function(x, rate=rate)
        found.append(tape.gradient(loss, [x, weight]))
    return found


@program
def a_method_with_an_instance_each():
    class Learner(tf.Module):
        def __init__(self, start):
            self.total, self.start = tf.Variable(0.0), start

        @tf.function
        def add(self, amount, times=2):
            return self.total.assign_add(amount * times + self.start)

    learners = [Learner(1.0), Learner(2.0)]
    return [each.add(rate) for rate in RATES for each in learners], learners[0].add(0.5, times=3)


@program
def a_saved_model_serves_every_call_that_was_made():
    holder, names = tf.Module(), list(map(str, range(23)))
    holder.weight = tf.Variable(2.0)
    holder.scale = tf.function(lambda x, rate: x * rate * holder.weight)
    holder.greet = tf.function(lambda name: tf.strings.length(name), autograph=False)

    def call(module):
        return [module.scale(tf.ones(n + 2), rate) for n, rate in enumerate(RATES)], list(map(module.greet, names))

    found = [call(holder), holder.scale.get_concrete_function(tf.ones(2), RATES[-1])(tf.ones(2))]
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(holder, folder)
        return found, call(tf.saved_model.load(folder))


# Varying lengths

LENGTHS = [5, 6, 7, 8, 9, 10, 1, 11, 0, 12, 6]
SHAPE_BODIES = {
    "nothing": lambda x: tf.reduce_sum(x * 2, axis=1),
    "shape": lambda x: tf.reduce_sum(x) / max(1, x.shape[1]),
    "or": lambda x: tf.reduce_sum(x) / (x.shape[1] or 1),
    "is_none": lambda x: x * (2 if x.shape[1] is None else 3),
    "as_list": lambda x: x * (2 if None in x.shape.as_list() else 3),
    "keras_shape": lambda x: x * (3 if isinstance(keras.ops.shape(x)[1], int) else 2),
    "equal": lambda x: x * (5 if x.shape == (2, 11) else 1),
    "text": lambda x: tf.strings.length(str(x.shape)),
    "len": lambda x: x * len(tf.transpose(x)),
    "unstack": lambda x: tf.add_n([tf.zeros(2), *tf.unstack(x, axis=1)]),
    "squeeze": lambda x: tf.shape(tf.squeeze(x)),
    "loop": lambda x: tf.map_fn(tf.reduce_sum, tf.transpose(x)),
    "dynamic": lambda x: tf.range(tf.shape(x)[1]),
    "a_bad_one": lambda x: x + tf.ones((2, 13))[:, :9] if x.shape[1] > 8 else x,
}


def with_varying_lengths(body):
    function = tf.function(body)
    return [error_of(functools.partial(function, tf.reshape(tf.range(2.0 * n), (2, n)))) for n in LENGTHS]


for name, body in SHAPE_BODIES.items():
    PROGRAMS[f"a_length_in_{name}"] = functools.partial(with_varying_lengths, body)


@program
def an_lstm_on_padded_batches():
    layers = [keras.layers.Embedding(9, 4, mask_zero=True), keras.layers.LSTM(3), keras.layers.Dropout(0.3)]
    model, optimizer = keras.Sequential([keras.Input((None,)), *layers]), keras.optimizers.SGD()

    @tf.function
    def step(tokens):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(tokens, training=True) - 1) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return [step(np.random.randint(0, 9, (4, n))) for n in range(3, 10)], model.get_weights()


# Traces that are paged out


@program
def an_old_trace_is_as_it_was():
    weight, state = tf.Variable(1.0), {"scale": 1.0}

    @tf.function
    def function(x, name):
        print("tracing", name)
        weight.assign_add(1.0)
        y = tf.cond(x[0] > 0, lambda: x * weight, lambda: -x)
        for _ in tf.range(len(name)):
            y *= state["scale"]
        return {"y": y, "none": None, "ragged": tf.RaggedTensor.from_row_lengths(y, [2, 0]), "name": name}

    found, x = [], tf.constant([1.0, 2.0])
    for n in [*range(30), *range(6)]:
        state["scale"] += 0.01
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = function(x, str(n))
        found += [result, tape.gradient(result["y"], [x, weight])]
    return found


@program
def an_old_trace_keeps_its_stream_its_python_and_its_gradient():
    @tf.custom_gradient
    def halved(v):
        return tf.identity(v), lambda upstream: upstream / 2

    def run(body):
        function, x, found = tf.function(lambda x, name: body(x), autograph=False), tf.constant(1.0), []
        for n in [*range(25), 0, 1]:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = function(x, str(n))
            found += [y, tape.gradient(y, x)]
        return found

    bodies = [lambda x: x * tf.random.uniform([]), halved, lambda x: tf.py_function(lambda v: v * 3, [x], tf.float32)]
    return list(map(run, bodies))


@program
def a_new_model_for_each_call():
    function = tf.function(lambda model, x: model(x))
    first = mlp()
    return [function(each, rows(2)) for each in [first, *(mlp() for _ in range(24)), first]]


# XLA


@rounded
def models_that_differ_only_a_little_under_xla():
    def trial(model, loss="mse", **adam):
        model.compile(keras.optimizers.Adam(**adam), loss, jit_compile=True)
        return model.fit(rows(), rows()[:, :1], batch_size=8, shuffle=False, verbose=0).history, model.get_weights()

    return [
        trial(mlp()),
        trial(mlp()),
        trial(mlp(), learning_rate=0.1),
        trial(mlp(), beta_1=0.5),
        trial(mlp(9)),
        trial(mlp(kernel_regularizer=keras.regularizers.L2(0.1))),
        trial(mlp(kernel_regularizer=keras.regularizers.L2(0.3))),
    ]


@program
def compiled_functions_with_their_own_variables_and_constants():
    def make(start, table):
        total = tf.Variable(start)
        return tf.function(lambda x: total.assign_add(tf.reduce_sum(x * table)), jit_compile=True)

    table = np.arange(3000, dtype="float32")
    other = np.where(table == 1500, 0, table)
    functions = [make(1.0, table), make(2.0, table), make(1.0, other), make(1.0, tf.constant(other))]
    return [function(tf.ones(3000)) for _ in range(2) for function in functions]


@rounded
def a_compiled_function_on_many_lengths():
    total = tf.Variable(0.0)

    @tf.function(jit_compile=True, input_signature=[tf.TensorSpec([None])])
    def function(x):
        total.assign_add(tf.reduce_sum(x))
        clamped = tf.gather(x, 14)  # XLA clamps an index that the graph refuses
        return total + clamped, tf.random.stateless_uniform([2], [1, 2]), keras.random.normal([2], seed=4)

    return [function(tf.range(float(n))) for n in [*range(15, 27), 3, 4]]


@program
def a_compiled_function_that_draws():
    functions = [tf.function(lambda x: x + tf.random.uniform(tf.shape(x)), jit_compile=True) for _ in range(2)]
    return len({float(function(tf.zeros(n))[0]) for function in functions for n in (1, 2, 1, 1)})


# Collections


@program
def the_programs_own_collection_frees_all():
    model = mlp()
    model.itself = [model]
    reference = weakref.ref(model)
    del model
    gc.collect()
    return reference() is None


@program
def variables_keep_their_names():
    return [tf.Variable(1.0, name=name).name for name in ("w_1", "w_2")]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    if hasattr(value, "dtype"):
        array = np.asarray(value)
        return {"dtype": str(array.dtype), "values": repr(value) if array.dtype == object else array.tolist()}
    return value


if __name__ == "__main__":
    tf.get_logger().setLevel("ERROR")
    results = {}
    for name in sys.argv[1:] or PROGRAMS:
        keras.utils.set_random_seed(1)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            result = plain(PROGRAMS[name]())
        results[name] = {"result": result, "printed": printed.getvalue()}
    print(json.dumps(results))
