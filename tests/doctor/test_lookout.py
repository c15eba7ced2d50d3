"""What a patched script keeps itself is named in the forecast and in the stop, with no second run."""

import subprocess
import sys
from pathlib import Path

import pytest

KEPT = {
    "a list": (
        "outputs, step = [], tf.function(lambda: tf.random.normal([2**16]))",
        "outputs.append(step())",
        "The list `outputs` keeps growing",
    ),
    "a tape": (
        "tape, weight = tf.GradientTape(persistent=True), tf.Variable(tf.ones(2**16))",
        "with tape: tf.tanh(weight)",
        "Open a new tape in each step",
    ),
    "a graph": (
        "tf.compat.v1.disable_eager_execution(); session = tf.compat.v1.Session()",
        "session.run(tf.constant(np.random.rand(2**17)))",
        "Build the op once",
    ),
    "a cache": (
        "rows = iter(tf.data.Dataset.range(3).repeat().map(lambda n: tf.fill([2**15], n)).cache())",
        "next(rows)",
        "`cache()` on endless input",
    ),
}


@pytest.mark.parametrize("kind", ["a list", *(pytest.param(kind, marks=pytest.mark.slow) for kind in list(KEPT)[1:])])
def test_the_forecast_and_the_stop_give_the_cause_its_line_and_its_fix(kind, tmp_path):
    set_up, step, words = KEPT[kind]
    script = Path(tmp_path, "train.py")
    script.write_text(f"import time, numpy as np, tensorflow as tf\n{set_up}\nwhile not time.sleep(0.002):\n    {step}")
    command = [sys.executable, "-m", "safetrain", "run", "--patch", "--memory-limit", "1GiB", str(script)]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
    named = [
        line for line in ran.stderr.splitlines() if words in line and f"train.py:{2 if 'cache' in kind else 4}" in line
    ]
    assert ran.returncode != 0 and len(named) >= 2, ran.stderr
    assert "will reach its limit" in named[0] and "job holds" in named[-1]
    assert "cured" not in ran.stderr and "safetrain doctor" not in ran.stderr
