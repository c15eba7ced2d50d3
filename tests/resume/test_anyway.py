"""People stop a run in order to change it."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import callbacks, optimizers

import safetrain
from tests.resume.whole import Start, X, Y, refused, undisturbed
from tests.zoo import FEATURES, assert_identical, linear, reseed


def script(start, optimizer=lambda: optimizers.Adam(0.1), width=1, listed=list, metrics=None, **more):
    model = keras.Sequential(
        [keras.Input((FEATURES,)), *[keras.layers.Dense(width)] * (width > 1), keras.layers.Dense(1)]
    )
    model.compile(optimizer(), "mse", metrics=metrics)
    return model, start.fit(model, **{"epochs": 4, "batch_size": 8, **more}, callbacks=listed())


def test_a_new_rate_wins_over_the_saved_state_and_the_next_start_needs_no_option(capsys):
    def by_hand(start):
        model, _ = script(start, epochs=2, shuffle=False)
        model.optimizer.learning_rate = 0.01
        start.fit(model, epochs=2, batch_size=8, shuffle=False)
        return model.get_weights()

    lower = {"optimizer": lambda: optimizers.Adam(0.01), "shuffle": False}
    Start(kill_at=2)(script, shuffle=False)
    Start(kill_at=1, resume="anyway")(script, **lower)
    assert capsys.readouterr().err.count("although its learning rate is 0.1, and this run's is 0.01.") == 1
    model, history = Start()(script, **lower)
    assert_identical(model.get_weights(), undisturbed(by_hand))
    assert len(history["loss"]) == 4


def plateau():
    return [callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=9)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "steps", "rate", "note"),
    [
        ({"batch_size": 4}, 4 + 8, 0.0125, "batch size is 8"),
        ({"x": X[:8], "y": Y[:8]}, 4 + 2, 0.0125, "data is different"),
        ({"listed": list}, 8, 0.1, "it had a ReduceLROnPlateau"),
        ({"optimizer": lambda: optimizers.SGD(0.2)}, 4, 0.05, "Its SGD starts afresh"),
        ({"optimizer": lambda: optimizers.Adam(optimizers.schedules.CosineDecay(1.0, 8)), "listed": list}, 8, 0, "Cos"),
    ],
)
def test_it_goes_on_from_the_saved_epoch_with_whatever_state_still_fits(changes, steps, rate, note, capsys):
    Start(kill_at=2)(script, listed=plateau)
    model, history = (again := Start(resume="anyway"))(script, **{"listed": plateau, **changes})
    assert (again.epochs, int(model.optimizer.iterations), len(history["loss"])) == ([2, 3], steps, 4)
    assert float(model.optimizer.learning_rate) == pytest.approx(rate, abs=1e-6)
    assert note in capsys.readouterr().err


def test_a_stop_in_mid_epoch_begins_that_epoch_again_on_other_batches():
    Start(kill_at=2, checkpoint_every=3)(script)
    model, _ = (again := Start(resume="anyway"))(script, batch_size=4)
    assert (again.epochs, int(model.optimizer.iterations)) == ([1, 2, 3], 3 + 12)


def test_weights_that_dont_fit_are_still_an_error():
    Start(kill_at=2)(script)
    with refused("weights don't fit"):
        Start(resume="anyway")(script, width=2)


def test_starting_afresh_moves_another_run_aside_whole():
    model, _ = Start()(script)
    (again := Start(resume=False))(script, width=2)
    (earlier,) = Path("run").glob("earlier-*")
    safetrain.load_weights(loaded := linear(), earlier)
    assert_identical(loaded.get_weights(), model.get_weights())
    assert again.epochs == [0, 1, 2, 3]
    with pytest.raises(ValueError, match='`resume` must be True, False or "anyway"'):
        safetrain.patch(resume="afresh")


def test_an_early_stop_with_more_patience_trains_on_and_one_with_less_is_another_run():
    def patient(start, patience):
        stop = callbacks.EarlyStopping("loss", min_delta=9, patience=patience, restore_best_weights=True)
        model, history = script(start, epochs=9, listed=lambda: [stop])
        return model.get_weights(), history, stop.stopped_epoch

    Start()(patient, 2)
    assert_identical((again := Start())(patient, 4), undisturbed(patient, 4))
    assert again.epochs == [3, 4]
    with refused("patience is 4, and this run's is 2"):
        Start()(patient, 2)


@pytest.mark.parametrize("kill_at", [2, None])
def test_another_metric_makes_no_other_run_and_leaves_history_in_step(kill_at, capsys):
    Start(kill_at)(script, metrics=["mse"], validation_split=0.5)
    model, history = (again := Start())(script, metrics=["mae"], validation_split=0.5)
    calm, expected = undisturbed(script, metrics=["mae"], validation_split=0.5)
    assert_identical(model.get_weights(), calm.get_weights())
    for name in ("mae", "val_mae"):
        expected[name][: kill_at or 4] = [np.nan] * (kill_at or 4)
    assert_identical(history, expected)
    assert len(again.epochs) == 4 - (kill_at or 4) and "`mae`, `val_mae`: new" in capsys.readouterr().err


def test_a_changed_metric_that_a_callback_acts_on_makes_another_run():
    def watched(start, power):
        def score(y, predicted):
            return (y - predicted[:, 0]) ** power

        reseed()
        script(start, metrics=[score], listed=lambda: [callbacks.EarlyStopping("score", mode="min", patience=9)])

    Start(kill_at=2)(watched, 2)
    with refused("`score`, which a callback acts on"):
        Start()(watched, 4)
