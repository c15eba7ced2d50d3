"""Checkpoints harm nothing else in the program."""

import contextlib
import os
import signal
import time
from pathlib import Path

import keras
import pytest

from safetrain import SafeTrainer
from safetrain.errors import SafeTrainWarning
from safetrain.loop.signals import Signals
from tests.zoo import data, linear

X, Y = data(16)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_during_a_fit_answers_even_an_immediate_sigterm():
    with Signals(terminations=True), Signals(terminations=True) as signals:
        for _ in range(10):
            if not (child := os.fork()):
                time.sleep(5)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        signal.raise_signal(signal.SIGTERM)  # the parent still holds it back
        assert signals.received == signal.SIGTERM
        signals.received = None


def backed_up_fit(filepath="best.weights.h5", crash_at=None, threshold=None, **options):
    def crash(epoch, logs):
        if epoch == crash_at:
            raise ZeroDivisionError

    keras.utils.set_random_seed(0)
    best = {"save_best_only": True, "save_weights_only": True, "initial_value_threshold": threshold}
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_begin=crash),
        keras.callbacks.ModelCheckpoint(filepath, "loss", mode="max", **best),  # so the first epoch is the best
        keras.callbacks.BackupAndRestore("backup"),
    ]
    with contextlib.suppress(ZeroDivisionError):
        SafeTrainer(linear(), **options).fit(X, Y, epochs=4, verbose=0, callbacks=callbacks)


def test_backup_and_restore_beside_save_best_only_is_warned_of_unless_the_best_file_is_safe():
    with pytest.warns(SafeTrainWarning, match="replaces best.weights.h5.*`checkpoint_dir`"):
        backed_up_fit()
    backed_up_fit("{epoch}.weights.h5")
    backed_up_fit(threshold=1.0)

    backed_up_fit(crash_at=2, checkpoint_dir="run")
    best = Path("best.weights.h5").read_bytes()
    backed_up_fit(checkpoint_dir="run")
    assert Path("best.weights.h5").read_bytes() == best
