"""What happens to a step that doesn't fit: it is split where that changes nothing, and refused otherwise."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from safetrain import MemoryLimitError, SafeTrainer, memory_usage
from safetrain.errors import SafeTrainWarning
from safetrain.memory import MemoryGuard
from safetrain.steps import sizing
from safetrain.tracing import footprint
from tests.tracing.splitting.test_same_result import COUPLED, TARGETS, X, regressor
from tests.zoo import FEATURES, assert_close, assert_identical, twins

MIB = 1 << 20
MANY = np.random.default_rng(0).normal(size=(1024, FEATURES)).astype("float32")


def wide(*middle, width=2048):
    """Each of its large tensors takes 32 MiB for 1,024 rows."""
    spread = [layers.RepeatVector(width), layers.Dense(4, "tanh"), *middle, layers.GlobalAveragePooling1D()]
    return regressor(*spread)


def fit(trainer, batch_size=1024, **options):
    return trainer.fit(MANY, MANY[:, :2], batch_size, verbose=0, **options)


@pytest.fixture
def room(monkeypatch):
    """Leave a step so many MiB, whatever earlier tests have left in this process."""

    def leave(mib):
        def require(guard, nbytes, what):
            if nbytes > mib * MIB:
                raise MemoryLimitError(f"There is no room for {what}.")

        monkeypatch.setattr(sizing, "_pooled", lambda: 0)
        monkeypatch.setattr(MemoryGuard, "left", lambda *_: mib * MIB)
        monkeypatch.setattr(MemoryGuard, "require", require)

    return leave


@pytest.mark.parametrize("micro_batch_size, is_rewritten", [(None, True), (256, False)])
def test_the_plan_lists_only_the_rewrites_that_run(micro_batch_size, is_rewritten):
    trainer = SafeTrainer(wide(layers.LayerNormalization(), width=64), micro_batch_size=micro_batch_size)
    fit(trainer)
    assert ("LayerNormalization" in trainer.plan.rewrites) is is_rewritten


def test_auto_splits_only_what_does_not_fit(room):
    ours, theirs = twins(wide)
    room(48)
    trainer = SafeTrainer(ours)
    fit(trainer, shuffle=False)
    assert trainer.plan.split.rows < 1024 and "a whole batch needs about" in str(trainer.plan)
    theirs.fit(MANY, MANY[:, :2], 1024, shuffle=False, verbose=0)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert_close(trainer.predict(MANY, 1024, verbose=0), theirs.predict(MANY, verbose=0))
    fit(trainer, 128)
    assert trainer.plan.split is None


@pytest.mark.parametrize(
    ("layer", "wish", "cause"),
    [
        (layers.BatchNormalization, "auto", "BatchNormalization"),
        (lambda: layers.Lambda(lambda x: tf.cumsum(x) / 9), "auto", "depend on each other"),
        (layers.ReLU, None, "micro_batch_size=None"),
    ],
)
def test_a_refusal_comes_before_any_step_and_its_advice_works(room, layer, wish, cause):
    room(40)
    model = wide(layer())
    before = model.get_weights()
    with pytest.raises(MemoryLimitError, match=f"one `train_step` on 1,024 rows.*{cause}") as caught:
        fit(SafeTrainer(model, micro_batch_size=wish))
    assert_identical(model.get_weights(), before)
    assert "leak" not in str(caught.value)
    batch_size, part = (
        int(re.search(rf"\b{name}=(\d+)", str(caught.value))[1]) for name in ("batch_size", "pass micro_batch_size")
    )
    fit(SafeTrainer(model, micro_batch_size=None), batch_size)
    fit(SafeTrainer(model, micro_batch_size=part))


def test_a_step_of_many_gigabytes_is_refused_by_the_real_guard():
    with pytest.raises(MemoryLimitError, match=r"that takes [\d.,]+ [GT]iB.*use batch_size=\d+"):
        fit(SafeTrainer(wide(width=1 << 20), memory_limit=memory_usage() + (4 << 30), micro_batch_size=None))


def test_a_later_and_longer_batch_is_split_when_it_comes(room):
    def make():
        model = keras.Sequential([keras.Input((None, 1)), layers.Dense(64, "tanh"), layers.GlobalAveragePooling1D()])
        model.compile("sgd", "mse")
        return model

    room(40)
    (ours, theirs), spec = twins(make), (tf.TensorSpec((256, None, 1)), tf.TensorSpec((256, 1)))
    batches = [(np.tile(MANY[:256, :1, None], (1, length, 1)), MANY[:256, 1:2]) for length in (2, 3, 4, 5, 600)]
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=spec).take(5)
    trainer = SafeTrainer(ours)
    trainer.fit(dataset, verbose=0)
    for batch in batches:
        theirs.train_on_batch(*batch)
    assert trainer.plan.split.rows < 256
    assert_close(ours.get_weights(), theirs.get_weights())


def test_a_small_model_is_not_estimated(monkeypatch):
    monkeypatch.setattr(footprint.Footprint, "need", None)
    trainer = SafeTrainer(regressor())
    trainer.fit(X, TARGETS, verbose=0)
    assert trainer.plan.split is None


def test_a_checkpoint_pins_the_split(room):
    class Killed(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            if epoch == 1:
                raise ZeroDivisionError

    def run(directory, *callbacks, **options):
        keras.utils.set_random_seed(0)
        trainer = SafeTrainer(wide(layers.Dropout(0.1)), checkpoint_dir=directory, **options)
        fit(trainer, epochs=2, callbacks=list(callbacks))
        return trainer

    room(40)
    undisturbed = run("undisturbed")
    with pytest.raises(ZeroDivisionError):
        run("killed", Killed())
    room(4000)
    with pytest.raises(SafeTrainWarning, match=r"took each batch in parts of \d+ rows, and this one takes it whole"):
        run("killed", micro_batch_size=None)
    resumed = run("killed")
    assert resumed.plan.split.rows == undisturbed.plan.split.rows
    assert_identical(resumed.model.get_weights(), undisturbed.model.get_weights())


@pytest.fixture
def small_device(monkeypatch):
    """A device that runs out of memory on more than 8 rows, but only once it has changed the weights."""
    run = sizing.Sizer.run

    def run_on_it(sizer, whole, layout, steps):
        def steps_on_it(trace):
            outputs = list(steps(trace))
            if (sizer.latest.rows if sizer.latest else layout.rows) > 8:
                raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")
            return iter(outputs)

        return run(sizer, whole, layout, steps_on_it)

    monkeypatch.setattr(sizing.Sizer, "run", run_on_it)


def test_a_device_that_runs_out_gets_smaller_parts(small_device):
    ours, theirs = twins(regressor)
    trainer, options = SafeTrainer(ours), {"batch_size": 22, "epochs": 2, "shuffle": False, "verbose": 0}
    assert_close(trainer.fit(X, TARGETS, **options).history, theirs.fit(X, TARGETS, **options).history)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert trainer.plan.split.rows == 8


def test_a_device_that_runs_out_on_coupled_rows_leaves_the_weights_whole(small_device):
    model = COUPLED["BatchNormalization"]()
    before = model.get_weights()
    with pytest.raises(MemoryLimitError, match=r"as they were.*batch_size=16.*BatchNorm.*micro_batch_size=16"):
        SafeTrainer(model).fit(X, TARGETS, verbose=0)
    assert_identical(model.get_weights(), before)


@pytest.mark.parametrize("method", ["train_on_batch", "test_on_batch", "predict_on_batch"])
def test_a_method_on_one_batch_obeys_the_limit(method):
    trainer = SafeTrainer(regressor(), memory_limit=memory_usage() + 50 * MIB)
    kept = np.ones(400 * MIB, "uint8")
    with pytest.raises(MemoryLimitError, match="over its limit"):
        getattr(trainer, method)(*(X, TARGETS)[: 1 if method.startswith("predict") else 2])
    del kept


@pytest.mark.parametrize("size", [0, -1, 2.5, True, "8", [4]])
def test_a_bad_size_fails_at_once(size):
    with pytest.raises((TypeError, ValueError), match="`micro_batch_size` must be"):
        SafeTrainer(regressor(), micro_batch_size=size)


@pytest.mark.parametrize("cause", ["just changed", r"tf\.shape\(x\)\[0\]", "eagerly", "sparse or ragged"])
def test_a_step_that_cannot_be_split_fails_before_any_work(cause):
    model, optimizer = regressor(), keras.optimizers.SGD()

    def train_step(x, y):
        x = tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else x
        for _ in range(2 if cause == "just changed" else 1):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(model(x) - y)) / (x.shape[0] if "shape" in cause else 1)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    x = tf.sparse.from_dense(X) if "sparse" in cause else X
    trainer = SafeTrainer(train_step=train_step, micro_batch_size=4, run_eagerly=cause == "eagerly")
    with pytest.raises(ValueError, match=f"can't split `train_step`, because .*{cause}.*smaller `batch_size`"):
        trainer.fit(tf.data.Dataset.from_tensors((x, TARGETS)), verbose=0)
    assert int(optimizer.iterations) == 0
