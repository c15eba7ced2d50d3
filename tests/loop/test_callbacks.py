import importlib
import io
import re
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

from safetrain import SafeTrainer
from tests.zoo import assert_close, classifier, data, linear, twins

X, Y = data(20)
X = X.astype("float32")


class Diary(callbacks.Callback):
    """Writes down every hook, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls, self.values = [], []
        for name in dir(callbacks.Callback):
            if name.startswith("on_") and not name.startswith("on_batch"):
                setattr(self, name, self._writer(name))

    def _writer(self, name):
        def write(*args, **kwargs):
            *numbers, logs = (*args, *kwargs.values())
            self.calls.append((name, *numbers, list(logs), [type(v) for k, v in logs.items() if k != "outputs"]))
            self.values += [np.sum(value) for value in logs.values()]

        return write

    def set_params(self, params):
        self.calls.append(params)


def unknown_length():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).filter(lambda *_: True)


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_every_hook_fires_as_under_keras(steps_per_execution):
    def diary(owner):
        written = Diary()
        common = {"batch_size": 4, "callbacks": [written], "verbose": 0}
        owner.fit(X, Y, epochs=2, shuffle=False, validation_data=(X[:8], Y[:8]), validation_freq=2, **common)
        owner.evaluate(X, Y, **common)
        owner.predict(X, **common)
        if steps_per_execution == 1:
            owner.evaluate(unknown_length(), **common)
        return written

    theirs, ours = twins(lambda: linear(steps_per_execution=steps_per_execution))
    theirs, ours = diary(theirs), diary(SafeTrainer(ours))
    assert ours.calls == theirs.calls
    assert_close(ours.values, theirs.values)


def test_built_in_callbacks_and_the_bar_keep_the_fast_path_and_their_effect(tmp_path, long_runs):
    def train(owner, name):
        listed = [
            callbacks.EarlyStopping("loss", min_delta=9, patience=3, restore_best_weights=True),
            callbacks.ModelCheckpoint(f"{name}-{{epoch}}.keras"),
            callbacks.ReduceLROnPlateau("loss", min_delta=9, patience=1),
            callbacks.CSVLogger(f"{name}.csv"),
            callbacks.TensorBoard(f"{name}-board", write_graph=False),
            callbacks.BackupAndRestore(f"{name}-backup"),
        ]
        return owner.fit(X, Y, batch_size=4, epochs=9, shuffle=False, callbacks=listed).history

    theirs, ours = twins(linear)
    trainer = SafeTrainer(ours)
    assert_close(train(trainer, "ours"), train(theirs, "theirs"))
    assert_close(ours.get_weights(), theirs.get_weights())
    assert (trainer.plan.mode, trainer.plan.steps_per_call) == ("xla", 1024)
    assert len(list(tmp_path.glob("ours-*.keras"))) == len((tmp_path / "ours.csv").read_text().splitlines()) - 1 == 4
    assert list((tmp_path / "ours-board" / "train").iterdir())


class OldName(callbacks.Callback):
    def on_batch_begin(self, batch, logs=None):
        pass


class OwnCheckpoint(callbacks.ModelCheckpoint):
    def on_train_batch_end(self, batch, logs=None):
        pass


def test_any_batch_hook_gets_one_step_a_call():
    trainer = SafeTrainer(linear())
    for watcher in [
        OldName(),
        callbacks.LambdaCallback(on_batch_end=lambda *_, **__: None),
        callbacks.ModelCheckpoint("a.weights.h5", save_weights_only=True, save_freq=100),
        OwnCheckpoint("b.weights.h5", save_weights_only=True),
        callbacks.TensorBoard("board", update_freq=2, write_graph=False),
    ]:
        trainer.fit(X, Y, batch_size=4, callbacks=[watcher], verbose=0)
        assert trainer.plan.steps_per_call == 1
        assert type(watcher).__name__ in str(trainer.plan)


@pytest.mark.parametrize("jit", [False, True])
def test_what_a_hook_sets_is_seen_by_the_very_next_step(jit):
    class Meddler(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.optimizer.learning_rate = 0.1 / (batch + 1)
            if batch == 1:
                self.model.set_weights([weight / 2 for weight in self.model.get_weights()])
                self.model.predict_on_batch(X)
            self.model.stop_training = batch == 3

    def train(owner):
        return owner.fit(X, Y, 4, 3, 0, [Meddler()], validation_data=(X, Y), shuffle=False).history

    theirs, ours = twins(linear)
    assert_close(train(SafeTrainer(ours, jit=jit)), train(theirs))
    assert int(ours.optimizer.iterations) == 4


def test_backup_and_restore_resumes_at_its_epoch():
    def crash(epoch, logs):
        if epoch == 2:
            raise RuntimeError("power cut")

    with pytest.raises(RuntimeError, match="power cut"):
        listed = [callbacks.BackupAndRestore("backup"), callbacks.LambdaCallback(on_epoch_begin=crash)]
        SafeTrainer(linear()).fit(X, Y, epochs=4, callbacks=listed, verbose=0)
    history = SafeTrainer(linear()).fit(X, Y, epochs=4, callbacks=[callbacks.BackupAndRestore("backup")], verbose=0)
    assert history.epoch == [2, 3]


def test_a_ready_callback_list_is_used_as_it_is(capsys):
    model, written = linear(), Diary()
    ready = callbacks.CallbackList([written], add_history=True, model=model)
    assert SafeTrainer(model).fit(X, Y, callbacks=ready) is ready.callbacks[-1]
    assert len(written.calls) == 6 and not capsys.readouterr().out


def test_validation_runs_an_overridden_evaluate():
    class Custom(keras.Sequential):
        def evaluate(self, x, y, **options):
            return {"rows": len(x), "first": float(y[0])}

    model = Custom([keras.Input((5,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    history = SafeTrainer(model).fit(X, np.arange(20), validation_split=0.25, verbose=0).history
    assert (history["val_rows"], history["val_first"]) == ([5], [15])


def test_summaries_in_call_go_to_tensorboards_writers(tmp_path):
    class Reporting(keras.layers.Layer):
        def call(self, x):
            tf.summary.scalar("inside", tf.reduce_mean(x), step=0)
            return x

    board = callbacks.TensorBoard("board", update_freq=1, write_graph=False)
    SafeTrainer(classifier(Reporting())).fit(X, Y, validation_data=(X, Y), callbacks=[board], verbose=0)
    for folder in ("train", "validation"):
        assert any(b"inside" in file.read_bytes() for file in (tmp_path / "board" / folder).iterdir())


def test_keras_config_caps_the_run(monkeypatch):
    monkeypatch.setattr(keras.config, "max_epochs", lambda: 2)
    monkeypatch.setattr(keras.config, "max_steps_per_epoch", lambda: 1)
    model = linear()
    with pytest.warns(UserWarning, match="Limiting"):
        SafeTrainer(model).fit(X, Y, batch_size=4, epochs=9, verbose=0)
    assert int(model.optimizer.iterations) == 2


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("place", ["terminal", "log file"])
def test_the_bar_shows_memory_and_redraws_only_where_that_works(place, monkeypatch):
    screen = Terminal() if place == "terminal" else io.StringIO()
    monkeypatch.setattr(sys, "stdout", screen)
    importlib.import_module("ipykernel")  # which doesn't make a notebook; tests/test_notebook.py starts a real one
    history = SafeTrainer(linear()).fit(X, Y, batch_size=4, epochs=2, validation_data=(X, Y))

    assert ("\r" in screen.getvalue()) == (place != "log file")
    shown = [line.split("\r")[-1] for line in screen.getvalue().split("\n")]
    assert shown[::2] == ["Epoch 1/2", "Epoch 2/2", ""]
    assert re.fullmatch(r"5/5 ━{20} \d+s \d+.?s/step - loss: [\d.]+ - val_loss: [\d.]+ - memory: [\d.,]+ .iB", shown[3])
    assert list(history.history) == ["loss", "val_loss"]
