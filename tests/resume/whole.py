"""Helpers for tests of whole scripts. A script is a function, and each start of it gets a patch of its own."""

import contextlib
import os
from pathlib import Path

import keras
import numpy as np
import pytest

import safetrain
from tests.resume.programs import Killed
from tests.zoo import data, reseed, unseen

X, Y = (each.astype("float32") for each in data(16))


class Start:
    """One start of a script. Pass its `hook` to each fit: that notes the epochs, and kills the script in one."""

    def __init__(self, kill_at=None, **options):
        self.epochs, self._kill_at, self._options = [], kill_at, {"checkpoint_dir": "run", **options}

    def __call__(self, script, *args, **kwargs):
        reseed()
        with contextlib.suppress(Killed), safetrain.patch(**self._options):
            return script(self, *args, **kwargs)
        assert len(self.epochs) == self._kill_at

    @property
    def hook(self):
        return keras.callbacks.LambdaCallback(on_epoch_begin=unseen(self._begin))

    def fit(self, model, x=X, y=Y, epochs=3, callbacks=(), **more):
        y = y if isinstance(x, np.ndarray) else None
        shuffle = y is not None or isinstance(x, keras.utils.PyDataset)
        listed = [*callbacks, self.hook]
        return model.fit(x, y, epochs=epochs, callbacks=listed, verbose=0, **{"shuffle": shuffle, **more}).history

    def _begin(self, epoch, logs):
        if len(self.epochs) == self._kill_at:
            raise Killed
        self.epochs.append(epoch)


def undisturbed(script, *args, **kwargs):
    """Return what a script gives in a folder of its own."""
    Path("calm").mkdir(exist_ok=True)
    os.chdir("calm")
    try:
        return Start(checkpoint_dir=None)(script, *args, **kwargs)
    finally:
        os.chdir("..")


def refused(match):
    return pytest.raises(safetrain.CheckpointError, match=f"(?s)belongs to another run.*{match}")
