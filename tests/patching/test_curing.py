"""The cures come and go with the patch, and say what they did."""

import gc
import html
import re
from pathlib import Path

import pytest
import tensorflow as tf

import safetrain
from safetrain._private import intercepts, kernels
from tests.patching.test_command import command

SCRIPT = """import sys, tensorflow as tf
scale = tf.function(lambda x, factor: x * factor)
for step in range(30):
    scale(tf.random.normal([2]), 1 / (step + 1) if sys.argv[1:] else 1.0)
"""
EAGER_SCRIPT = """import keras, tensorflow as tf
quiet = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)], name="quiet")
chatty = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: print() or x)], name="<chatty>")
for step in range(40):
    quiet(tf.ones((1, 2))), chatty(tf.ones((1, 2)))
"""


@pytest.mark.slow
def test_a_cure_gets_a_line_at_the_end_and_on_the_page_and_a_healthy_script_none():
    Path("train.py").write_text(SCRIPT)
    said = command("run", "--report", "page.html", "train.py", "anneal").stderr.splitlines()
    (line,) = [each for each in said if "cured" in each]
    sentence = "25 calls of a `tf.function` with new numbers or lengths shared one trace"
    assert line.endswith(f"train.py:4: {sentence}.")
    assert html.escape(sentence) in Path("page.html").read_text()
    assert "safetrain:" not in command("run", "--patch", "train.py").stderr


@pytest.mark.slow
def test_the_page_says_which_models_were_traced_and_why_the_others_were_not():
    Path("train.py").write_text(EAGER_SCRIPT)
    assert "safetrain:" not in command("run", "--report", "page.html", "train.py").stderr.replace("page.html", "")
    cells = [html.unescape(each) for each in re.findall(r"<td[^>]*>(.*?)</td>", Path("page.html").read_text())]
    assert cells[cells.index("quiet") :][:4] == ["quiet", "40", "35", ""]
    assert cells[cells.index("<chatty>") :][:4] == ["<chatty>", "40", "0", "It calls `print`."]


def test_undo_takes_every_cure_back():
    def state():
        places = map(intercepts._find, [*intercepts.PLACES.values(), *kernels.RANDOM_OPS])
        return [vars(owner)[name] for owner, name in places], list(gc.callbacks), gc.get_freeze_count() > 0

    before = state()
    with safetrain.patch():
        with safetrain.patch(jit=False):
            pass
        assert state() != before
    assert state() == before


def test_a_stream_with_its_own_seed_goes_on_after_the_patch():
    def draw():
        return [float(tf.random.uniform([], seed=seed)) for seed in range(1, 300)]

    tf.random.set_seed(1)
    expected = [draw(), draw()]
    with safetrain.patch():
        tf.random.set_seed(1)
        first = draw()
    assert [first, draw()] == expected
