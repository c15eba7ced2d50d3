"""The patch, the guard, clean-up, isolation and the doctor beside Keras 2; and what is refused."""

import os
import re
import subprocess
import sys
from pathlib import Path

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras
from tf_keras import callbacks, layers

import safetrain
from safetrain import MemoryLimitError, SafeTrainer, SafeTrainError
from safetrain.callbacks import MemoryGuardCallback, per_block
from tests import zoo
from tests.keras_2.zoo import Rows, X, Y, classifier, seeded, tape_step
from tests.memory.test_guard import limit_with_room_for
from tests.zoo import assert_close, no_keras_loop

SCRIPT = """
{}
import numpy as np
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.ones((8, 2)), np.ones(8), verbose=0, workers=2)
print(type(model).__module__, model.train_function.experimental_get_tracing_count())
"""


def python(*arguments, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)


def test_patch_takes_its_methods_and_gives_them_back():
    ours, theirs = seeded(classifier), seeded(classifier)
    with safetrain.patch():
        ours.fit(Rows(), epochs=2, shuffle=False, verbose=0, max_queue_size=2)
        predicted = ours.predict(X, verbose=0)
    theirs.fit(Rows(), epochs=2, shuffle=False, verbose=0)
    assert no_keras_loop(ours) and not no_keras_loop(theirs)
    assert_close(predicted, theirs.predict(X, verbose=0))


def test_a_models_own_fit_runs():
    class Doubling(keras.Sequential):
        def predict(self, x, **options):
            return super().predict(2 * x, **options)

    model = Doubling([layers.Activation("linear")])
    assert_close(SafeTrainer(model).predict(X, verbose=0), 2 * X)
    assert no_keras_loop(model)


@pytest.mark.parametrize(
    ("imports", "legacy"), [("import tf_keras as keras", "0"), ("from tensorflow import keras", "1")]
)
def test_an_unedited_script_is_patched(imports, legacy):
    Path("old.py").write_text(SCRIPT.format(imports))
    ran = python("-m", "safetrain", "run", "--patch", "old.py", TF_USE_LEGACY_KERAS=legacy)
    assert ran.stdout.split() == ["tf_keras.src.engine.sequential", "0"], ran.stderr


def test_the_guards_callback_and_per_block_work_in_its_own_fit():
    kept, steps = [], []
    leak = callbacks.LambdaCallback(on_batch_end=lambda *_, **__: kept.append(np.ones(8 << 20, "uint8")))
    look = per_block(callbacks.LambdaCallback(on_batch_end=lambda batch, logs: steps.append(batch)))
    (model := classifier()).fit(X, Y, 16, verbose=0, callbacks=[look, MemoryGuardCallback()])
    assert steps == [0, 1, 2]
    with pytest.raises(MemoryLimitError):
        model.fit(X, Y, 1, verbose=0, callbacks=[leak, MemoryGuardCallback(limit_with_room_for(100))])


def test_cleanup_is_refused_inside_its_own_fit():
    with pytest.raises(SafeTrainError, match="`fit` is under way"):
        classifier().fit(X, Y, verbose=0, callbacks=[callbacks.LambdaCallback(lambda *_: safetrain.cleanup())])


@pytest.mark.slow
def test_isolated_carries_a_model_both_ways():
    class Twice(layers.Layer):
        def call(self, x):
            return 2 * x

    def train(model):
        return model, SafeTrainer(model).fit(X, Y, shuffle=False, verbose=0)

    there, history = safetrain.isolated(train)(model := classifier(Twice()))
    own = model.fit(X, Y, shuffle=False, verbose=0)
    assert_close((there.get_weights(), history.history), (model.get_weights(), own.history))


@pytest.mark.slow
def test_the_doctor_tells_a_sweep_that_keeps_its_models_from_one_that_cleans_up():
    kept = []

    def trial():
        model = classifier(layers.Dropout(0.1))
        SafeTrainer(model).fit(X, Y, 48, verbose=0)
        return model

    assert safetrain.diagnose(lambda: kept.append(classifier().fit(X, Y, 48, verbose=0))).leaking
    kept.clear()
    assert safetrain.diagnose(safetrain.run_scope(lambda: trial() and None)).leaking is False


def test_parts_of_the_other_keras_are_refused():
    pair = r"This {} is of Keras {} .*beside it is of Keras {} .*take both from `{}`"
    with pytest.raises(TypeError, match=pair.format("EarlyStopping", 3, 2, "tf_keras")):
        SafeTrainer(classifier()).fit(X, Y, callbacks=[keras_3.callbacks.EarlyStopping()])
    with pytest.raises(TypeError, match=pair.format("EarlyStopping", 2, 3, "keras")):
        SafeTrainer(zoo.classifier()).fit(X, Y, callbacks=[callbacks.EarlyStopping()])
    with pytest.raises(TypeError, match=pair.format("Adam", 3, 2, "tf_keras")):
        SafeTrainer(train_step=tape_step(keras_3.optimizers.Adam())[2]).fit(X, Y)
    model, optimizer = zoo.classifier(), keras.optimizers.legacy.SGD()
    with pytest.raises(TypeError, match=pair.format("SGD", 2, 3, "keras")):
        SafeTrainer(train_step=lambda x, y: optimizer.minimize(lambda: model(x), model.weights)).fit(X, Y)


def test_a_mismatched_release_a_strategy_and_graph_mode_are_refused(monkeypatch):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        mirrored = classifier()
    with pytest.raises(ValueError, match="MirroredStrategy only with Keras 3"):
        SafeTrainer(mirrored).fit(X, Y)
    with tf.Graph().as_default(), pytest.raises(ValueError, match=r"TF1's graph mode.*safetrain run"):
        SafeTrainer(mirrored)
    monkeypatch.setattr(keras, "__version__", "2.15.1")
    with pytest.raises(ValueError, match=r"tf_keras 2\.15\.1 doesn't match TensorFlow .*pip install"):
        SafeTrainer(mirrored)


@pytest.mark.slow
def test_info_says_which_keras_tf_keras_is():
    assert re.search(r"tf\.keras +Keras 2", python("-m", "safetrain", "info", TF_USE_LEGACY_KERAS="1").stdout)


def test_a_keras_3_program_never_imports_it():
    program = SCRIPT.format("import keras, safetrain, sys; safetrain.patch()").replace(", workers=2", "")
    ran = python("-c", program.rpartition("print")[0] + "sys.exit('tf_keras' in sys.modules)")
    assert ran.returncode == 0, ran.stderr


def test_only_the_adapter_asks_which_keras_it_is():
    package = Path(safetrain.__file__).parent
    naming = {
        path.name for path in package.rglob("*.py") if '"tf_keras' in path.read_text() and "editions" not in path.parts
    }
    assert naming == {"packages.py"}
