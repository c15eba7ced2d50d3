"""The guess that goes into MemoryLimitError, from counters alone."""

import gc
import subprocess
import sys

import pytest
import tensorflow as tf

from safetrain.leaks import Baseline
from tests.doctor import programs


def guess(round_, rounds):
    gc.collect()  # what earlier tests dropped would be suspects too
    baseline = Baseline()
    for _ in range(rounds):
        round_()
    return baseline.likely_cause()


@pytest.mark.parametrize(
    ("name", "rounds", "words"),
    [
        ("decay_epsilon", 15, "`epsilon` is a new Python float"),
        ("cache_after_repeat", 1, "before `repeat()`"),
        ("call_numpy_under_a_tape", 8, "py_function"),
        ("redefine_a_custom_gradient", 22, "gradient registry"),
    ],
)
def test_a_leak_gets_a_likely_cause_and_its_cure_gets_none(name, rounds, words):
    program = programs.LEAKS[name].program
    assert guess(program(cured=True), rounds) is None
    assert words in guess(program(), rounds)


def test_thousands_of_seeded_draws_are_a_likely_cause_and_a_few_are_not():
    tf.random.set_seed(1)
    try:
        assert guess(lambda: tf.random.uniform(()), 20) is None
        assert "tf.random.Generator" in guess(lambda: tf.compat.v1.random.get_seed(None), 2001)
    finally:
        tf.random.set_seed(None)


def test_guessing_does_not_load_tensorflow():
    code = "import sys; from safetrain.leaks import *\n"
    code += "print(likely_cause(), Baseline().likely_cause(), 'tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None None False\n"
