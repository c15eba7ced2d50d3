"""The files that a fit wrote are a part of its result."""

import builtins
import configparser
import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import safetrain
from safetrain.errors import SafeTrainWarning
from safetrain.resume import files
from tests.resume.whole import Start, X, Y, undisturbed
from tests.zoo import assert_identical, linear


def by_a_temporary_name(model, folder):
    model.save_weights(f"{folder}/draft.weights.h5")
    os.replace(f"{folder}/draft.weights.h5", f"{folder}/best.weights.h5")


def with_pickle(model, folder):
    (Path(folder) / "best.pkl").write_bytes(pickle.dumps(model.get_weights()))


def loaded(model, load):
    load()
    return model.get_weights()


WAYS = {
    "save_model": (
        lambda model, folder: keras.saving.save_model(model, f"{folder}/best.keras"),
        lambda model, folder: keras.saving.load_model(f"{folder}/best.keras").get_weights(),
    ),
    "renamed": (
        by_a_temporary_name,
        lambda model, folder: loaded(model, lambda: model.load_weights(f"{folder}/best.weights.h5")),
    ),
    "pickle": (with_pickle, lambda model, folder: pickle.loads(Path(folder, "best.pkl").read_bytes())),
    "tf.train": (
        lambda model, folder: tf.train.Checkpoint(kernel=model.weights[0].value).write(f"{folder}/best"),
        lambda model, folder: tf.train.load_variable(f"{folder}/best", "kernel/.ATTRIBUTES/VARIABLE_VALUE"),
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_fold_finds_its_own_best_file_in_a_folder_that_is_new_at_each_start(way):
    def script(start):
        (save, load), folder, found = WAYS[way], tempfile.mkdtemp(dir="."), []
        for fold in range(2):
            model = linear()
            keep = callbacks.LambdaCallback(on_epoch_end=lambda epoch, _, model=model: epoch or save(model, folder))
            start.fit(model, X[fold::2], Y[fold::2], callbacks=[keep])
            found.append(load(model, folder))
        return found

    usual = builtins.open, os.replace, keras.Model.save
    Start(kill_at=5)(script)
    assert_identical((again := Start())(script), undisturbed(script))
    assert again.epochs == [2] and usual == (builtins.open, os.replace, keras.Model.save)


def test_a_checkpoint_managers_files_come_back():
    def script(start):
        model = linear()
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(kernel=model.weights[0].value), "tf", max_to_keep=2)
        start.fit(model, callbacks=[callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: manager.save(epoch))])
        return tf.train.latest_checkpoint("tf"), sorted(os.listdir("tf"))

    expected = Start()(script)
    shutil.rmtree("tf")
    assert (again := Start())(script) == expected and not again.epochs


def test_logs_that_the_script_empties_or_that_a_later_fit_replaces_come_back():
    def script(start):
        tables = []
        with open("losses.txt", "w") as log:
            log.write("begun\n")
            for _ in range(2):
                note = callbacks.LambdaCallback(on_epoch_end=lambda _, logs: print(logs["loss"], file=log))
                start.fit(linear(), callbacks=[note, callbacks.CSVLogger("log.csv")])
                tables.append(Path("log.csv").read_text())
                log.write("done\n")
        return tables, Path("losses.txt").read_text()

    Start(kill_at=5)(script)
    assert Start()(script) == undisturbed(script)


def test_what_others_have_appended_to_a_shared_log_stays():
    def note(epoch, logs):
        with open("all.log", "a") as log:
            log.write(f"{epoch} {logs['loss']:.0f}\n")

    def script(start):
        start.fit(linear(), callbacks=[callbacks.LambdaCallback(on_epoch_end=note)])

    Start(kill_at=2)(script)
    with open("all.log", "a") as log:
        log.write("another job\n")
    Start()(script)
    assert [line.split()[0] for line in Path("all.log").read_text().splitlines()] == ["0", "1", "another", "2"]


def each_epoch(start, epochs=5):
    saver = callbacks.ModelCheckpoint("models/{epoch}.weights.h5", save_weights_only=True)
    start.fit(linear(), epochs=epochs, callbacks=[saver])
    return sorted(os.listdir("models"))


def test_only_a_few_copies_are_kept_and_a_fit_whose_files_cant_be_put_back_is_trained_again(monkeypatch, capsys):
    monkeypatch.setattr(files, "_LEAST_ROOM", 0)
    expected = Start()(each_epoch)
    assert len(os.listdir("run/safetrain-shared")) == 4  # three for each of the two checkpoints
    os.remove("models/5.weights.h5")
    assert (again := Start())(each_epoch) == expected and not again.epochs

    shutil.rmtree("models")
    assert (again := Start())(each_epoch) == expected and len(again.epochs) == 5
    assert "models/1.weights.h5 is gone" in capsys.readouterr().err

    shutil.rmtree("models")
    with pytest.warns(SafeTrainWarning, match="models/1.weights.h5, which it wrote, is gone"):
        Start()(each_epoch, 6)


def test_a_finished_fit_with_a_new_saver_is_trained_again_and_one_with_a_new_printer_is_not():
    printer = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: print(logs))
    Start()(lambda start: start.fit(linear(), epochs=5))
    (again := Start())(lambda start: start.fit(linear(), epochs=5, callbacks=[printer]))
    assert not again.epochs
    assert len(Start()(each_epoch)) == 5


def test_a_checkpoint_cant_have_a_file_written_where_the_program_never_would():
    names = files.Names({"saver": "models/{epoch}.keras"}, {"best"})
    assert all(map(names.mentions, ["models/3.keras", "best-3.npy"]))
    assert not any(map(names.mentions, ["train.py", "models/../../best", "/elsewhere/best"]))


def test_a_trackers_own_files_and_a_backup_of_the_directory_are_not_the_runs():
    def back_up(epoch, logs):
        tempfile.NamedTemporaryFile(dir=".", delete=False).close()
        shutil.copytree("run", "backup", dirs_exist_ok=True)
        Path("epoch.json").write_text(json.dumps(logs))

    Start()(lambda start: start.fit(linear(), callbacks=[callbacks.LambdaCallback(on_epoch_end=back_up)]))
    with np.load("run/safetrain-fit1-00000003.npz") as stored:
        assert [each["path"] for each in json.loads(stored["manifest.json"])["state"]["files"]] == ["epoch.json"]


def test_load_weights_gives_what_on_train_end_set():
    def script(start):
        model = linear()
        halve = callbacks.LambdaCallback(on_train_end=lambda _: model.set_weights([w / 2 for w in model.get_weights()]))
        start.fit(model, callbacks=[halve])
        return model.get_weights()

    for _ in range(2):
        expected = Start()(script)
        safetrain.load_weights(model := linear(), "run")
        assert_identical([model.get_weights(), expected], [undisturbed(script)] * 2)


def test_a_library_may_hold_anything_while_it_opens_a_file():
    Path("settings.ini").write_text("[rates]\nfirst = 0.1")

    def rate(_):
        parser = configparser.ConfigParser()
        parser.read({"settings.ini": {1: 0, "keys that can't be sorted": 0}})
        return parser.getfloat("rates", "first")

    model = linear()
    safetrain.SafeTrainer(model, checkpoint_dir="run").fit(
        X, Y, callbacks=[keras.callbacks.LearningRateScheduler(rate)], verbose=0
    )
    assert float(model.optimizer.learning_rate) == pytest.approx(0.1)
