"""A fit is found by what it is, wherever in the script it now stands."""

import contextlib
import glob
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import pytest

import safetrain
from safetrain.errors import SafeTrainWarning
from tests.resume.programs import Killed
from tests.resume.whole import Start, X, Y, refused, undisturbed
from tests.zoo import FEATURES, assert_identical, linear, reseed, unseen

pytestmark = pytest.mark.slow


def wide(width, rate=0.01):
    model = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(width), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def trials(start, widths, rate=0.01):
    results = []
    for width in widths:
        reseed()
        results.append(start.fit(wide(width, rate)))
    return results


def test_a_commented_out_trial_shifts_nothing_and_the_fits_after_it_are_new():
    Start(kill_at=5)(trials, [2, 3])
    with refused("learning rate is 0.01, and this run's is 0.02.*anyway"):
        Start()(trials, [3], rate=0.02)
    assert (again := Start())(trials, [3, 4]) == undisturbed(trials, [3, 4])
    assert again.epochs == [2, 0, 1, 2]


def test_another_model_is_refused_without_the_offer_to_go_on_and_one_more_of_a_sweep_is_trained(capsys):
    Start()(trials, [2])
    with refused("units is 2, and this run's is 5.*weights don't fit"):
        Start()(trials, [5])
    Start()(trials, [2, 3])
    (again := Start())(trials, [5, 2, 3])
    assert again.epochs == [0, 1, 2] and "begins anew" in capsys.readouterr().err


def test_the_scripts_lists_and_dicts_get_only_what_each_restored_fit_added():
    def script(start, widths):
        losses, by_width = [], {}
        for width in widths:
            reseed()

            def note(epoch, logs, width=width):
                losses.append(logs["loss"])
                by_width[width] = logs["loss"]

            start.fit(wide(width), callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note)])
        return losses, by_width

    Start()(script, [2, 3, 4])
    assert (again := Start())(script, [5, 3, 4]) == undisturbed(script, [5, 3, 4])
    assert len(again.epochs) == 3


def test_a_rate_that_is_set_after_an_interruption_or_a_reload_is_not_overwritten():
    def script(start, rate=None):
        model = keras.saving.load_model("last.keras") if rate else wide(2)
        model.optimizer.learning_rate = rate or 0.01
        start.fit(model, callbacks=[keras.callbacks.ModelCheckpoint("last.keras")])

    def notebook(start):
        press = keras.callbacks.LambdaCallback(on_epoch_end=unseen(lambda *_: signal.raise_signal(signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt):
            start.fit(model := wide(2), callbacks=[press])
        model.optimizer.learning_rate = 0.125
        start.fit(model)
        return float(model.optimizer.learning_rate)

    Start(kill_at=2)(script)
    with refused("this run's is 0.5"):
        Start()(script, 0.5)
    assert Start(checkpoint_dir="notebook")(notebook) == 0.125


def test_a_script_that_skips_what_is_done_is_not_refused_after_a_kill_between_two_fits():
    Start(kill_at=3)(trials, [2, 3])
    assert Start()(trials, [3]) == undisturbed(trials, [3])


def test_an_unseeded_ensemble_of_like_fits_gets_each_member_back():
    def script(start):
        random.seed()
        models = [linear() for _ in range(3)]
        return [start.fit(model) for model in models]

    first = Start()(script)
    assert (again := Start())(script) == first and not again.epochs and first[0] != first[1]


def test_fits_in_threads_are_saved_and_found_in_any_order():
    def script(start, order):
        models, together = [wide(width) for width in (2, 3)], threading.Barrier(2)
        meet = keras.callbacks.LambdaCallback(on_train_begin=unseen(lambda _: together.wait(60)))
        with ThreadPoolExecutor(2) as pool:
            histories = list(pool.map(lambda at: start.fit(models[at], callbacks=[meet], shuffle=False), order))
        return dict(zip(order, histories))

    first = Start()(script, [0, 1])
    assert (again := Start())(script, [1, 0]) == first and not again.epochs


def test_a_ctrl_c_that_the_script_caught_is_a_part_of_its_run():
    def script(start, presses):
        press = unseen(lambda epoch, logs: presses and epoch == 1 and signal.raise_signal(signal.SIGINT))
        model = linear()
        with contextlib.suppress(KeyboardInterrupt):
            start.fit(model, epochs=50, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=press)])
        model.compile("adam", "mse")
        return start.fit(model), model.get_weights()

    Start(kill_at=4)(script, presses=True)
    assert_identical((again := Start())(script, presses=False), undisturbed(script, presses=True))
    assert again.epochs == [2]


def test_a_cell_that_is_interrupted_resumes_when_run_again_and_trains_on_when_changed():
    def notebook(start):
        model, plateau = linear(), keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)
        press = unseen(lambda epoch, logs: epoch in (1, 3) and signal.raise_signal(signal.SIGINT))
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                start.fit(model, epochs=9, callbacks=[plateau, keras.callbacks.LambdaCallback(on_epoch_end=press)])
        start.fit(model, epochs=1, batch_size=4)

    (start := Start())(notebook)
    assert start.epochs == [0, 1, 2, 3, 0]


@pytest.mark.parametrize("counts_epochs", [True, False], ids=["initial_epoch", "weights alone"])
def test_a_scripts_own_reload_finds_the_checkpoint_even_if_its_file_is_ahead(counts_epochs):
    def script(start):
        saved = sorted(glob.glob("epoch-*.weights.h5"))
        model = wide(2)
        if saved:
            model.load_weights(saved[-1])
        saver = keras.callbacks.ModelCheckpoint("epoch-{epoch}.weights.h5", save_weights_only=True)
        return start.fit(model, epochs=5, batch_size=8, initial_epoch=len(saved) * counts_epochs, callbacks=[saver])

    Start(kill_at=3, checkpoint_every=4)(script)
    assert (again := Start())(script) == undisturbed(script)
    assert again.epochs == [1, 2, 3, 4]


def test_the_next_round_from_a_finished_fits_file_is_trained_and_not_handed_that_fit():
    def script(start, dies):
        model = linear()
        for number in range(len(glob.glob("round-*")), 2):
            if number:
                if dies:
                    raise Killed
                model.load_weights("round-0.weights.h5")
            start.fit(model)
            model.save_weights(f"round-{number}.weights.h5")

    Start(kill_at=3)(script, dies=True)
    (again := Start())(script, dies=False)
    assert again.epochs == [0, 1, 2]


def test_load_weights_gives_what_the_latest_run_ended_with():
    def phases(start, *epochs):
        model = linear()
        for each in epochs:
            start.fit(model, epochs=each)
        return model.get_weights()

    Start()(phases, 2, 1)
    for options, epochs in [({}, 2), ({}, 3), ({"resume": False}, 1)]:
        expected = Start(**options)(phases, epochs)
        safetrain.load_weights(model := linear(), "run")
        assert_identical(model.get_weights(), expected)


def test_a_loop_of_fits_is_told_early_what_its_directory_grows_to_and_a_few_folds_are_not():
    def script(start, fits):
        model = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(1 << 16)])
        model.compile("sgd", "mse")
        for _ in range(fits):
            start.fit(model, X[:2], Y[:2, None], epochs=1)

    Start()(script, 5)
    with pytest.raises(SafeTrainWarning, match=r"grows by 1\.5\d MiB a fit: to 15\d MiB after 100.*Checkpoint.*range"):
        Start()(script, 25)
    assert len(list(Path("run").glob("*.npz"))) == 6
