"""The examples and recipes for limits and sweeps, at small sizes."""

import gc
import importlib
import re
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf

import safetrain
from safetrain.memory import memory_usage
from tests.memory.processes import MIB, REPOSITORY, run_python

EXAMPLES = REPOSITORY / "examples"


@pytest.mark.slow
def test_the_session_loop_runs_under_the_supervisor_and_resumes(tmp_path):
    script = EXAMPLES / "session_loop.py"
    result = run_python("-m", "safetrain", "run", "--memory-limit", "2GiB", script, tmp_path, "--steps", "100")
    assert (result.returncode, result.stdout[:9]) == (0, "step 100:"), result.stderr
    resumed_from, loss = runpy.run_path(script)["train"](str(tmp_path), steps=200)
    assert resumed_from == 100
    assert loss < 0.6


def test_each_tasks_graph_is_saved_and_freed(tmp_path):
    run_task = runpy.run_path(EXAMPLES / "graph_per_task.py")["run_task"]

    def growth(run):
        before = memory_usage()
        assert max(run(task, tmp_path, mib=24) for task in range(2)) < 1e-3
        return memory_usage() - before

    run_task(0, tmp_path, mib=24)  # TensorFlow's allocator keeps a pool for the next run
    gc.disable()  # as it is in effect between two of Python's full collections
    try:
        assert growth(run_task) < 20 * MIB
        assert growth(run_task.__wrapped__) > 40 * MIB
    finally:
        gc.enable()
        gc.collect()
    assert tf.train.load_variable(str(tmp_path / "task-1"), "probe").any()


@pytest.mark.slow
def test_the_feedback_model_is_trained_elsewhere_and_handed_back(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(EXAMPLES / "feedback_buffer_isolated.py")
    sequences = example["waves"](40)
    model, history = example["train"](sequences, epochs=3)
    first, *_, last = history.history["loss"]
    untrained = example["build"]()
    assert type(model) is type(untrained)
    errors = [np.mean((each(sequences[:1]) - sequences[:1]) ** 2) for each in (model, untrained)]
    assert last < first and errors[0] < errors[1] / 10


@pytest.mark.slow
def test_in_the_recipes_a_trial_over_its_limit_fails_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/memory.md").read_text(), re.DOTALL):
        exec(block, page)
    by_optuna = {trial.params["width"]: trial.state.name for trial in page["study"].trials}
    by_tuner = {trial.hyperparameters["width"]: trial.status for trial in page["tuner"].oracle.trials.values()}
    assert by_optuna == {8: "COMPLETE", 2_000_000: "FAIL", 16: "COMPLETE"}
    assert by_tuner == {8: "COMPLETED", 2_000_000: "FAILED", 16: "COMPLETED"}
    assert len(set(page["fold_losses"])) == 5


def test_restored_folds_trace_nothing_new_and_match_a_fresh_model():
    def new_trainer():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(10, "softmax")]
        model = keras.Sequential([keras.Input((64,)), *layers])
        model.compile("adam", "sparse_categorical_crossentropy")
        return model, safetrain.SafeTrainer(model, seed=0)

    x, y = np.random.default_rng(0).random((2, 40, 64)), np.arange(40) % 10
    (model, trainer), (fresh, other) = new_trainer(), new_trainer()
    untrained = trainer.snapshot()
    trainer.fit(x[0], y, verbose=0)
    traces = trainer.trace_count
    trainer.restore(untrained)
    trainer.fit(x[1], y, verbose=0)
    other.fit(x[1], y, verbose=0)
    assert trainer.trace_count == traces
    assert all(map(np.array_equal, model.get_weights(), fresh.get_weights()))


def test_a_snapshot_comes_back_from_an_isolated_fit():
    def new_trainer():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
        model.compile("adam", "mse")
        return safetrain.SafeTrainer(model)

    def train():
        trainer = new_trainer()
        trainer.fit(x, x, verbose=0)
        return trainer.snapshot(), trainer.predict(x, verbose=0)

    x, trainer = np.ones((8, 2), "float32"), new_trainer()
    snapshot, prediction = safetrain.isolated(train)()
    trainer.restore(snapshot)
    np.testing.assert_allclose(trainer.predict(x, verbose=0), prediction, rtol=1e-6)


def test_the_script_for_a_mac_passes_here(capsys, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "scripts")
    failures = importlib.import_module("checks").run(importlib.import_module("check_mac").CHECKS)
    output = capsys.readouterr().out
    assert failures == 0, output
    assert len(re.findall(r"^ok", output, re.MULTILINE)) >= 6
