import random
import time
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks
from numpy.random import normal

from safetrain import RetraceError, SafeTrainer, SafeTrainError, TraceError
from safetrain.errors import SafeTrainWarning
from tests.zoo import assert_close, assert_identical, data, twins

X, Y = data(20)
Y = Y.astype("float32")[:, None]


def regression(optimizer=None):
    model, optimizer = keras.Sequential([keras.layers.Dense(1)]), optimizer or keras.optimizers.SGD(0.1)

    def eval_step(x, y):
        return tf.reduce_mean((model(x) - y) ** 2)

    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = eval_step(x, y)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return types.SimpleNamespace(model=model, optimizer=optimizer, train_step=train_step, eval_step=eval_step)


@pytest.mark.parametrize("options", [{"jit": False}, {"jit": True}, {"run_eagerly": True}], ids=str)
def test_a_step_function_gives_the_history_of_the_same_compiled_model(options):
    ours, theirs = twins(lambda: (parts := regression(), parts.model.build((None, 5)))[0])
    theirs.model.compile(theirs.optimizer, "mse")
    trainer = SafeTrainer(ours.model, train_step=ours.train_step, eval_step=ours.eval_step, **options)

    def run(owner):
        halving = callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        history = owner.fit(X, Y, 6, 2, 0, [halving], validation_split=0.25, shuffle=False).history
        return history, owner.evaluate(X, Y, verbose=0), owner.train_on_batch(X, Y), owner.predict(X, verbose=0)

    assert_close(run(trainer), run(theirs.model))
    assert not hasattr(ours.model, "optimizer") and not ours.model.compiled


@pytest.mark.parametrize("eager", [False, True])
def test_metrics_that_a_step_updates_are_logged_and_reset_each_epoch(eager):
    rows, mean, idle = keras.metrics.Sum(name="rows"), keras.metrics.Mean(name="mean"), keras.metrics.Sum(name="idle")

    def train_step(batch):
        rows.update_state(tf.shape(batch["x"])[0])
        mean.update_state(batch["x"])
        return {"mean": mean.result(), "alias": mean.result(), "largest": tf.reduce_max(batch["x"]), "one": 1}

    trainer = SafeTrainer(train_step=train_step, track=[idle], run_eagerly=eager)
    history = trainer.fit({"x": np.arange(5.0)}, batch_size=4, epochs=2, shuffle=False, verbose=0).history
    assert_close(history, {"rows": [5, 5], "mean": [2, 2], "alias": [2, 2], "largest": [3.2, 3.2], "one": [1, 1]})


def test_callbacks_work_with_no_model_at_all():
    parts = regression(keras.optimizers.SGD(3.0))  # diverges, so the first epoch is the best
    weights = []
    listed = [
        callbacks.LambdaCallback(on_epoch_end=lambda *_: weights.append(parts.model.get_weights())),
        callbacks.EarlyStopping("loss", patience=2, restore_best_weights=True),
        callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=2),
        callbacks.ModelCheckpoint("best.weights.h5", "loss", save_weights_only=True),
    ]
    history = SafeTrainer(train_step=parts.train_step).fit(X, Y, epochs=9, callbacks=listed, verbose=0)
    assert history.epoch == [0, 1, 2] and float(parts.optimizer.learning_rate) == 1.5
    assert_identical(parts.model.get_weights(), weights[0])
    history.model.load_weights("best.weights.h5")
    assert_identical(parts.model.get_weights(), weights[2])


def test_with_several_optimizers_a_callback_that_needs_the_optimizer_gets_an_error():
    first, second = regression(), regression()
    trainer = SafeTrainer(train_step=lambda x, y: first.train_step(x, y) + second.train_step(x, y))
    with pytest.raises(SafeTrainError, match=r"ReduceLROnPlateau.*2 optimizers"):
        trainer.fit(X, Y, callbacks=[callbacks.ReduceLROnPlateau("loss")], verbose=0)
    assert int(first.optimizer.iterations) == 0

    class Own(callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.optimizer.learning_rate = 0.0

    with pytest.raises(SafeTrainError, match=r"optimizer\.learning_rate"):
        trainer.fit(X, Y, callbacks=[Own()], verbose=0)


COUNT = 0


class Counting:
    calls = 0

    def __call__(self, x):
        self.calls += 1


class Noisy(keras.Layer):
    def call(self, x):
        return x + np.random.rand()


def freezers():
    count, total, losses, state, rng = 0, 0.0, [], {"steps": 0}, np.random.default_rng(0)
    ticks, noisy, cells = iter(range(9)), keras.Sequential([Noisy()]), np.zeros(3)

    def closure(x):
        nonlocal count
        count += 1

    def module_level(x):
        global COUNT
        COUNT += 1

    def running_total(x):
        nonlocal total
        total += tf.reduce_sum(x)

    def entry(x):
        state["steps"] += 1

    def array(x):
        cells[0] += 1

    @tf.function
    def helper(x):
        losses.append(x)

    return {
        "adds to or removes from": lambda x: helper(x),
        "`count`.*tf.Variable": closure,
        "`COUNT`": module_level,
        "`total`": running_total,
        r"`state\['steps'\]`": entry,
        r"`cells\[...\]`": array,
        r"\.calls`": Counting(),
        "`losses`.*Return the value": lambda x: losses.append(tf.reduce_sum(x)),
        "`rng`.*tf.random.Generator": lambda x: rng.normal(),
        "`np.random.rand`": lambda x: tf.reduce_sum(noisy(x)),
        "`normal`": lambda x: normal(),
        "`random.random`": lambda x: 1.0 if random.random() < 2 else 0.0,
        "differs from call to call": lambda x: float(next(ticks)),
        "the time": lambda x: time.time_ns() % 100_003,
        "new variables": lambda x: tf.reduce_sum(keras.layers.Dense(1)(x)),
        r"\.numpy\(\)": lambda x: x.numpy().sum(),
        r"float\(\)": lambda x: f"{tf.reduce_sum(x):.2f}",
        "NumPy function": lambda x: np.mean(x),
    }


@pytest.mark.parametrize("message", freezers())
def test_python_that_a_trace_would_freeze_is_named_before_training(message):
    began = []
    with pytest.raises(TraceError, match=f"(?s){message}.*run_eagerly=True"):
        SafeTrainer(train_step=freezers()[message]).fit(
            X, callbacks=[callbacks.LambdaCallback(on_train_begin=began.append)]
        )
    assert not began


def test_run_eagerly_is_the_way_out():
    seen = []
    SafeTrainer(train_step=lambda x: seen.append(x.numpy()), run_eagerly=True).fit(X, batch_size=4, verbose=0)
    assert len(seen) == 5 and seen[0].dtype == np.float32


def test_a_print_a_first_call_that_builds_and_scratch_attributes_are_no_false_alarm():
    class Learner:
        total = None

        def __init__(self):
            self.layers, self.dropout = [], keras.layers.Dropout(0.5)

        def step(self, x):
            print("tracing", x.shape)
            if self.total is None:
                self.total = tf.Variable(0.0)
                self.layers.append(keras.layers.Dense(2))
            self.hidden = self.dropout(self.layers[0](x), training=True) + tf.random.normal([])
            if tf.reduce_sum(self.hidden) < np.inf:
                self.total.assign_add(1.0)

    learner = Learner()
    trainer = SafeTrainer(train_step=learner.step)
    for _ in range(2):
        trainer.fit(X, batch_size=4, verbose=0)
    assert (float(learner.total), trainer.trace_count) == (10, 1)


def test_a_changed_python_value_or_trainable_flag_retraces_outside_the_cap():
    settings, layer, unrelated = {"scale": 1.0, "epoch": 0}, keras.layers.Dense(1), types.SimpleNamespace(offset=0.0)
    layer.build((None, 5))

    @tf.function
    def train_step(x):
        return {"value": settings["scale"] + unrelated.offset, "trainable": len(layer.trainable_weights)}

    trainer = SafeTrainer(train_step=train_step, max_traces=1)

    def logs(**options):
        return trainer.fit(X, verbose=0, **options).history

    assert logs() == {"trainable": [2], "value": [1]}
    settings["epoch"], unrelated.note = 7, "the step reads neither"
    assert logs() and trainer.trace_count == 1
    unrelated.offset, layer.trainable = 2.0, False
    assert logs() == {"trainable": [0], "value": [3]}
    anneal = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: settings.update(scale=10.0 * epoch))
    assert logs(epochs=2, callbacks=[anneal])["value"] == [2, 12]


def test_a_value_that_a_batch_hook_changes_is_seen_by_the_next_step_up_to_the_cap():
    settings = {"weight": 0.0}
    trainer = SafeTrainer(train_step=lambda: settings["weight"], max_traces=3)
    anneal = callbacks.LambdaCallback(on_train_batch_begin=lambda step, logs: settings.update(weight=float(step)))
    assert trainer.fit(steps_per_epoch=3, callbacks=[anneal], verbose=0).history == {"loss": [1]}
    with pytest.raises(RetraceError, match=r"settings\['weight'\].* was 1\.0, and is now 2\.0.*tf\.Variable"):
        trainer.fit(steps_per_epoch=9, callbacks=[anneal], verbose=0)


@pytest.mark.parametrize(
    ("train_step", "options", "error", "message"),
    [
        (lambda x: 0.0, {}, TypeError, r"def train_step\(x, y\)"),
        (lambda x, y: x, {}, TypeError, r"shape \(20, 5\).*reduce_mean"),
        (lambda x, y: (1.0, 2.0), {}, TypeError, "a tuple.*Name each"),
        (lambda x, y: {"note": "fine"}, {}, TypeError, "text"),
        (lambda x, y: 0.0, {"validation_split": 0.5}, ValueError, "eval_step"),
        (lambda: 0.0, {"x": None, "y": None}, ValueError, "steps_per_epoch"),
    ],
)
def test_a_bad_step_gets_its_cause_and_its_fix(train_step, options, error, message):
    with pytest.raises(error, match=message):
        SafeTrainer(train_step=train_step).fit(**{"x": X, "y": Y, "verbose": 0, **options})


class Tutorial:
    def __init__(self):
        self.layer, self.optimizer = keras.layers.Dense(1), keras.optimizers.SGD(0.1)
        self.accuracy, self.scale = keras.metrics.BinaryAccuracy("hits"), 1.0

    @tf.function(jit_compile=True)
    def scaled(self):
        return tf.constant(self.scale)

    @tf.function
    def step(self, x, y):
        self.accuracy.update_state(y > 0, self.layer(x))
        self.optimizer.apply([tf.ones_like(weight) for weight in self.layer.weights], self.layer.weights)
        return {"scale": self.scaled(), "wide": x.dtype == tf.float64}


def test_a_tf_function_method_is_unwrapped_with_its_instance_and_its_helpers_never_go_stale():
    owner = Tutorial()
    trainer = SafeTrainer(train_step=owner.step)
    stopping = callbacks.EarlyStopping("hits")
    for owner.scale in (1.0, 2.0):
        history = trainer.fit(tf.constant(X), Y, callbacks=[stopping], verbose=0).history
        assert (history["scale"], history["wide"], len(history["hits"])) == ([owner.scale], [1], 1)
    assert stopping.mode == "max" and "2 variables and 1 optimizers" in repr(trainer.snapshot())
    assert type(vars(Tutorial)["scaled"]) is type(tf.function(abs))


def test_two_metrics_of_one_name_are_refused():
    first, second = keras.metrics.Sum(name="total"), keras.metrics.Sum(name="total")
    with pytest.raises(ValueError, match="two metrics named 'total'"):
        SafeTrainer(train_step=lambda x: (first(x), second(x), None)[-1]).fit(X)


def test_many_lengths_that_start_to_vary_one_by_one_stay_under_the_cap():
    batches = (tuple(np.ones((2, 1 + (feature < step))) for feature in range(6)) for step in range(7))
    trainer = SafeTrainer(train_step=lambda *features: None, max_traces=3)
    assert trainer.fit(batches, shuffle=False, verbose=0).epoch == [0]


def sentences(lengths):
    return ((np.ones((4, length)), np.ones((4, 3))) for length in lengths)


def shapes_step(shapes):
    def train_step(tokens, labels):
        shapes((tuple(tokens.shape), tuple(labels.shape)))
        return {"length": tf.shape(tokens)[1], "sum": tf.reduce_sum(tokens[0])}

    return train_step


def test_varying_lengths_keep_the_batch_axis_static():
    shapes = set()
    trainer = SafeTrainer(train_step=shapes_step(shapes.add))
    trainer.fit(sentences(range(1, 30)), shuffle=False, verbose=0)
    assert shapes == {((4, None), (4, 3))} and "vary" in trainer.plan.reason


def test_buckets_pad_only_what_varies_and_bound_the_programs(long_runs):
    shapes = set()
    trainer = SafeTrainer(train_step=shapes_step(shapes.add), buckets=[8, 4])
    history = trainer.fit(sentences([2, 2, 2, 4, 5, 3, 8, 6]), steps_per_epoch=8, shuffle=False, verbose=0).history
    assert shapes == {((4, 4), (4, 3)), ((4, 8), (4, 3))} and trainer.plan.mode == "xla"
    assert history == {"length": [5.5], "sum": [4]}

    ragged = tf.ragged.constant([[1.0], [1.0, 1.0], [], [1.0] * 5])
    assert trainer.fit(ragged, np.ones((4, 3)), shuffle=False, verbose=0).history == {"length": [8], "sum": [1]}
    with pytest.raises(ValueError, match=r"length 9.*buckets=\[4, 8, 9\]"):
        trainer.fit(sentences([2, 9]), shuffle=False, verbose=0)


def test_past_the_budget_new_shapes_run_on_the_graph():
    trainer = SafeTrainer(train_step=lambda tokens, _: tf.reduce_sum(tokens[0]), jit=True, max_traces=2)
    with pytest.warns(SafeTrainWarning, match="2 shapes"):
        assert trainer.fit(sentences(range(1, 8)), shuffle=False, verbose=0).history == {"loss": [4]}
