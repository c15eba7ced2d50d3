"""Two logical devices, and two worker processes on loopback, do what one device does."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples import two_workers
from safetrain.data.shares import Sharing
from tests.distribute import jobs
from tests.zoo import assert_close, assert_identical

ROOT = Path(__file__).parents[2]


def run(folder, configs, *scenarios):
    """Return each process's exit code and output."""
    started = []
    try:
        for number, config in enumerate(configs):
            environment = {**os.environ, "PYTHONPATH": str(ROOT), **({"TF_CONFIG": config} if config else {})}
            with open(folder / f"output-{number}", "w") as output:
                command = [sys.executable, "-m", "tests.distribute.scenarios", *scenarios]
                started.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output))
        return [(process.wait(240), (folder / f"output-{n}").read_text()) for n, process in enumerate(started)]
    finally:
        for process in started:
            process.kill()


def result(folder, scenario, worker=0):
    path = folder / f"{scenario}-{worker}.pickle"
    assert path.exists(), (folder / f"output-{worker}").read_text()[-3000:]
    return pickle.loads(path.read_bytes())


def test_two_devices_match_one_and_what_isnt_mirrored_is_refused(tmp_path):
    run(tmp_path, [None], "compiled_model", "step_function", "refusals")
    assert_close(result(tmp_path, "compiled_model"), jobs.compiled_model(None))
    assert_close(result(tmp_path, "step_function"), jobs.step_function(None))
    model, strategy, optimizer = result(tmp_path, "refusals")
    assert "`model` was made outside the scope of the MirroredStrategy" in model
    assert "doesn't support CentralStorageStrategy" in strategy
    assert "`model.optimizer` was made outside" in optimizer


@pytest.mark.timeout(500)
@pytest.mark.slow
def test_two_workers_match_one_device_stop_together_and_survive_a_death(tmp_path):
    scenarios = ["compiled_model", "step_function", "disagreements", "orders", "stops", "death"]
    (_, chief_output), (code, other_output) = run(tmp_path, two_workers.loopback_cluster(2), *scenarios)

    for job in (jobs.compiled_model, jobs.step_function):
        assert_close(result(tmp_path, job.__name__), job(None))
        assert_identical(result(tmp_path, job.__name__, 1), result(tmp_path, job.__name__))

    for worker in (0, 1):
        errors, steps = result(tmp_path, "disagreements", worker)
        named = [
            "data: worker 0 has float32[22, 5]",
            "batch size: worker 0 has 4, worker 1 has 5",
            "epochs",
            "number of rows",
        ]
        assert steps == 0 and all(
            f"ValueError: The workers disagree on the {name}" in error for name, error in zip(named, errors)
        )

        errors, steps = result(tmp_path, "orders", worker)
        assert ["don't read the same batches" in str(each) for each in errors] == [True] * 3 + [False] * 2
        assert errors[3:] == [None, None] and steps == 4

        (memory, terminated), resumed, undisturbed = result(tmp_path, "stops", worker)
        assert (
            memory.startswith("MemoryLimitError: Training stopped at step 2 of epoch 2")
            and terminated == "SystemExit: 143"
        )
        assert_identical(resumed[1], undisturbed[1])
        assert_close(resumed[0], undisturbed[0], 1e-6)
    assert len(list(tmp_path.glob("signal/*.npz"))) == 2  # the first epoch's, and one for the stop

    assert "Epoch 1/3" in chief_output and "Epoch" not in other_output
    assert {path.name for path in tmp_path.glob("[lm]o*")} == {"log-0.csv", "model-0.keras"}

    assert code == -9 and "SafeTrainError: Worker 0 has lost contact" in result(tmp_path, "death")
    (_, chief_output), _ = run(tmp_path, two_workers.loopback_cluster(2), "after_death")
    assert "resuming at step 1 of epoch 2" in chief_output
    assert_identical(result(tmp_path, "after_death", 1)[1], undisturbed[1])


@pytest.mark.slow
def test_the_example_starts_two_workers_with_one_command():
    ran = subprocess.run([sys.executable, two_workers.__file__], capture_output=True, text=True, timeout=240)
    assert ran.returncode == 0 and ran.stdout.count("Epoch 5/5") == 1, ran.stderr


@given(rows=st.integers(1, 40), workers=st.integers(1, 4), local=st.integers(1, 3))
def test_the_replicas_shares_cover_a_batch_once_and_lie_within_their_workers(rows, workers, local):
    covered = []
    for worker in range(workers):
        sharing = Sharing(workers * local, range(worker * local, (worker + 1) * local))
        own = [row for replica in sharing.local for row in sharing.of_replica(rows, replica)]
        assert list(sharing.of_worker(rows)) == (own or [0])
        covered += own
    assert covered == list(range(rows))
