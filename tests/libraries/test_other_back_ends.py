"""Unedited scripts on JAX and PyTorch, killed and restarted, end as they do under plain Python."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.patching.test_command import command

SCRIPT = """
import os, signal, sys, keras, numpy as np
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(64, 6, 3)).astype("float32")
y = (x.sum(axis=(1, 2)) > 0).astype("int32")
layers, last = keras.layers, keras.layers.Dense(2, "softmax")
model = keras.Sequential(
    [layers.Conv1D(4, 2), layers.BatchNormalization(), layers.Dropout(0.3), layers.Flatten(), last]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

def kill(epoch, logs):
    if os.path.exists(f"kill-{len(phases)}-{epoch}"):
        os.remove(f"kill-{len(phases)}-{epoch}")
        os.kill(os.getpid(), signal.SIGKILL)

phases = []
callbacks = [
    keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=1),
    keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True),
    keras.callbacks.LambdaCallback(on_epoch_begin=kill),
]
phases.append(model.fit(x, y, batch_size=8, epochs=4, validation_split=0.25, callbacks=callbacks, verbose=0).history)
if keras.backend.backend() == "torch":
    import torch
    rows = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    data = torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True)
else:
    import tensorflow as tf
    data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(64, seed=1).batch(8)
phases.append(model.fit(data, epochs=3, validation_data=(x, y), callbacks=callbacks, shuffle=False, verbose=0).history)
print(phases, [each.tolist() for each in [*model.get_weights(), *keras.saving.load_model("best.keras").get_weights()]])
"""


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_killed_script_ends_as_an_undisturbed_one(backend):
    Path("train.py").write_text(SCRIPT)
    environment = {**os.environ, "KERAS_BACKEND": backend}
    plain = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, env=environment, check=True)
    for name in ("kill-0-2", "kill-1-2"):
        Path(name).touch()
    runs = [command("run", "--checkpoint-dir", "run", "train.py", KERAS_BACKEND=backend) for _ in range(3)]
    assert [each.returncode for each in runs] == [137, 137, 0], runs[-1].stderr
    assert f"Keras is running on {backend}" in runs[0].stderr
    assert all("resuming after epoch 2" in each.stderr and "not exactly" not in each.stderr for each in runs[1:])
    assert runs[-1].stdout == plain.stdout
