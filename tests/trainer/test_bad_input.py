import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from safetrain import CheckpointError, MemoryLimitError, SafeTrainer, safe_dataset
from safetrain.errors import SafeTrainWarning
from tests.zoo import assert_identical, data, linear

X, Y = data()


def dataset(x=X):
    return tf.data.Dataset.from_tensor_slices((x, Y)).batch(8)


BAD_FITS = [
    ({"y": Y[:-1]}, ValueError, "`x` has 44, `y` has 43"),
    ({"x": X[:0], "y": Y[:0]}, ValueError, "zero rows"),
    ({"x": X[:, :4]}, ValueError, "expected"),
    ({"x": X.tolist()}, ValueError, r"np\.array\(x\)"),
    ({"x": "data.csv"}, ValueError, "of type str"),
    ({"x": None}, ValueError, "`x` is None"),
    ({"x": X.astype(object)}, ValueError, "dtype object"),
    ({"x": pd.DataFrame(X).assign(city="Oslo")}, ValueError, "text columns .'city'"),
    ({"y": np.float32(1)}, ValueError, "single value"),
    ({"validation_data": (X[:, :4], Y)}, ValueError, "expected"),
    ({"validation_data": lambda: dataset(X[:, :4])}, ValueError, "expected"),
    ({"validation_data": (X, Y[:3])}, ValueError, "In `validation_data`"),
    ({"validation_data": (X, Y), "validation_freq": 0.5}, ValueError, "validation_freq"),
    ({"validation_split": 0.999}, ValueError, "no rows to train"),
    ({"validation_split": -0.1}, ValueError, "no rows to validate"),
    ({"x": dataset, "y": None, "validation_split": 0.1}, ValueError, "needs arrays"),
    ({"x": dataset}, ValueError, "`y` can't be passed"),
    ({"x": lambda: dataset().take(0), "y": None}, ValueError, "is empty"),
    ({"x": lambda: iter([[X, Y]]), "y": None}, ValueError, "must yield a tuple"),
    ({"x": lambda: iter([(X, Y)]), "y": None, "class_weight": {0: 1}}, ValueError, "class_weight"),
    ({"class_weight": {0: 1}, "sample_weight": Y}, ValueError, "together"),
    ({"class_weight": [1, 2]}, ValueError, "must map"),
    ({"y": [Y, Y], "sample_weight": X}, ValueError, "several outputs"),
    ({"batch_size": -1}, ValueError, "batch_size"),
    ({"batch_size": 64, "drop_remainder": True}, ValueError, "leaves nothing"),
    ({"epochs": "3"}, TypeError, "epochs"),
    ({"shuffle": "rows"}, ValueError, "shuffle"),
    ({"verbose": "loud"}, ValueError, "verbose"),
    ({"callbacks": [keras.callbacks.EarlyStopping]}, TypeError, "Create the callback"),
    ({"workers": 4}, TypeError, "workers"),
]


@pytest.mark.parametrize(("given", "error", "message"), BAD_FITS, ids=[case[2] for case in BAD_FITS])
def test_bad_input_is_named_before_any_weight_changes(given, error, message):
    model = linear()
    before = model.get_weights()
    given = {name: value() if callable(value) else value for name, value in given.items()}
    with pytest.raises(error, match=message):
        SafeTrainer(model).fit(**{"x": X, "y": Y, "shuffle": False, "verbose": 0, **given})
    assert_identical(model.get_weights(), before)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"jit": "yes"}, ValueError, "`jit`"),
        ({"jit": True, "run_eagerly": True}, ValueError, "Drop one"),
        ({"max_traces": 0}, ValueError, "max_traces"),
        ({"buckets": 32}, ValueError, "buckets"),
        ({"seed": -1}, ValueError, "seed"),
        ({"track": [3]}, TypeError, "tf.Variable"),
        ({"train_step": 0.5}, TypeError, "must be a function"),
        ({"memory_limit": "8"}, ValueError, "8"),
        ({"memory_limit": "10MiB"}, MemoryLimitError, "already holds"),
        ({"checkpoint_every": "10"}, ValueError, "checkpoint_every"),
        ({"checkpoint_every": "3 weeks"}, ValueError, "checkpoint_every"),
        ({"checkpoint_dir": "gs://bucket/run"}, CheckpointError, "mounted"),
        ({"checkpoint_dir": f"{__file__}/run"}, CheckpointError, "nothing can be written"),
    ],
)
def test_bad_options_fail_at_once(options, error, message):
    with pytest.raises(error, match=message):
        SafeTrainer(linear(), **options)


def test_a_wrong_shape_is_named_on_a_used_trainer_too_and_costs_no_later_trace():
    trainer = SafeTrainer(linear())
    for _ in range(2):
        trainer.fit(X, Y, verbose=0)
        with pytest.raises(ValueError, match="expected"):
            trainer.fit(X[:, :4], Y, verbose=0)
    assert trainer.trace_count == 2


def test_an_uncompiled_model_can_only_predict():
    trainer = SafeTrainer(keras.Sequential([keras.layers.Dense(2)]))
    for method in (trainer.fit, trainer.evaluate, trainer.train_on_batch, trainer.test_on_batch):
        with pytest.raises(ValueError, match=r"compile\(\)"):
            method(X, Y)
    assert trainer.predict(X, verbose=0).shape == trainer.predict_on_batch(X).shape == (44, 2)


def test_the_other_entry_points_check_their_data_too():
    trainer = SafeTrainer(linear())
    for call in (trainer.evaluate, trainer.train_on_batch, trainer.test_on_batch, safe_dataset):
        with pytest.raises(ValueError, match="`y` has 1"):
            call(X, Y[:1])
        with pytest.raises(ValueError, match="zero rows"):
            call(X[:0], Y[:0])
    with pytest.raises(ValueError, match="zero rows"):
        trainer.predict(X[:0])
    with pytest.raises(ValueError, match="epochs"):
        trainer.evaluate(X, Y, epochs=2)


def test_other_back_ends_retired_models_and_non_models_are_refused(monkeypatch):
    with pytest.raises(TypeError, match=r"retired copy of Keras 2.*tf_keras"):
        SafeTrainer(type("Sequential", (), {"__module__": "tensorflow.python.keras.engine.sequential"})())
    with pytest.raises(TypeError, match="train_step="):
        SafeTrainer(lambda x, y: None)
    with pytest.raises(TypeError, match="Keras model"):
        SafeTrainer()
    model = linear()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(ValueError, match="KERAS_BACKEND=tensorflow"):
        SafeTrainer(model)


def test_a_checkpoint_schedule_without_a_directory_warns():
    with pytest.warns(SafeTrainWarning, match="saves nothing without a `checkpoint_dir`"):
        SafeTrainer(linear(), checkpoint_every="5min")
