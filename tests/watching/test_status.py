"""A run can be watched from outside: with `safetrain inspect`, and on its page."""

import dataclasses
import html
import json
import os
import shutil
import sys
import time
from pathlib import Path

import keras
import psutil
import pytest

from safetrain import SafeTrainer, memory_usage
from safetrain.state import inspection
from safetrain.state.status import NAME, Status
from safetrain.watching import publishing
from tests.patching.test_command import ROOT, command
from tests.zoo import data, linear, unseen

SAMPLE = Path(__file__).parents[1] / "state/formats/status-1"


def shown(directory):
    return inspection.to_text(inspection.inspect(directory))


def test_inspect_shows_a_live_run_from_before_its_first_save_to_its_end(monkeypatch):
    monkeypatch.setattr(publishing, "SECONDS_BETWEEN_WRITES", 0.01)
    seen = []

    def look(epoch, logs):
        while (status := Status.read(Path("run"))) is None or (status.epoch, status.step) != (epoch, 2):
            time.sleep(0.01)
        seen.append(shown("run"))

    trainer = SafeTrainer(linear(), checkpoint_dir="run", memory_limit=(limit := memory_usage() + 2**30))
    trainer.fit(*data(), epochs=3, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=unseen(look))])
    assert f"alive, as process {os.getpid()}" in seen[0] and "last save: none yet" in seen[0]
    assert "epoch 2 of 3, step 2 of 2" in seen[1] and "time left: about" in seen[1] and "s ago)" in seen[1]
    assert inspection.inspect("run")["run"]["limit"] == limit
    shutil.copytree("run", "copy")
    assert "fit1 finished at" in shown("run") and "not running here; this was copied" in shown("copy")


@pytest.mark.parametrize(
    ("changes", "state"),
    [
        ({"started": 1.0}, "dead"),
        ({"started": 1.0, "ended": "finished"}, "ended"),
        ({"host": "elsewhere", "pid": 1}, "alive"),
        ({"host": "elsewhere", "updated": 1.0}, "dead"),
    ],
)
def test_a_reused_process_id_and_another_machine_are_judged_rightly(changes, state):
    dataclasses.replace(Status("fit1", "epoch", 0, 9, directory=os.getcwd()), **changes).write(Path())
    assert inspection.inspect(".")["run"]["state"] == state


def test_format_1_opens_and_a_damaged_status_counts_as_none():
    assert "epoch 3 of 10, step 40 of 100" in shown(SAMPLE)
    for text in ("", "[]", json.dumps({**json.loads((SAMPLE / NAME).read_text()), "epoch": "3"})):
        Path(NAME).write_text(text)
        assert Status.read(Path()) is None


SCRIPT = """
import os, time, keras, numpy as np
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
def pause(epoch, logs):
    while epoch == 5:
        time.sleep(0.1)
        if os.path.exists("fill"):
            b"x" * 2**31
hook = keras.callbacks.LambdaCallback(on_epoch_begin=pause)
model.fit(np.eye(8), np.ones(8), epochs=1000, validation_split=0.25, verbose=0, callbacks=[hook])
"""


@pytest.mark.slow
def test_the_page_is_kept_up_to_date_and_a_killed_runs_leads_with_why():
    Path("train.py").write_text(SCRIPT)
    words = "run", "--checkpoint-dir", "run", "--report", "page.html", "--memory-limit", "1500MiB", "train.py", "<b>"
    job = psutil.Popen([sys.executable, "-m", "safetrain", *words], env={**os.environ, "PYTHONPATH": str(ROOT)})
    try:
        while "epoch 6 of 1,000" not in (live := Path("page.html").read_text() if Path("page.html").exists() else ""):
            assert job.poll() is None and time.time() < job.create_time() + 100
            time.sleep(0.2)
        assert "alive, as process" in command("inspect", "run").stdout
    finally:
        Path("fill").touch()
        job.wait()
    assert 'http-equiv="refresh"' in live and "val_loss (dashed)" in live and "<b>" not in live
    last = html.unescape(Path("page.html").read_text())
    assert "refresh" not in last and "val_loss (dashed)" in last
    assert last.index("it was killed because the job holds") < last.index("It was at epoch 6") < last.index("Peak")
    assert "dead, as after a kill" in command("inspect", "run").stdout
