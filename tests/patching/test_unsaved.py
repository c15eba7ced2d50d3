"""With a checkpoint directory, training that isn't being saved is said to be so, early and once."""

import subprocess
import sys
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import safetrain
from safetrain.patching import other_programs
from tests.patching.test_command import command
from tests.zoo import data, linear

X, Y = (each.astype("float32") for each in data(4))


def step_of(model):
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(X) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step


def eager_loop():
    step = step_of(linear())
    return [step() for _ in range(60)]


def traced_loop():
    step = tf.function(step_of(linear()))
    return [step() for _ in range(60)]


def loop_of_batches():
    model = linear()
    return [model.train_on_batch(X, Y) for _ in range(60)]


def session_loop():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        step = tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(tf.Variable(1.0) ** 2)
        session.run(tf.compat.v1.global_variables_initializer())
        return [session.run(step) for _ in range(60)]


def saved_loop():
    step = step_of(model := linear())
    return [[step() for _ in range(30)] for _ in safetrain.Checkpoint(track=[model]).range(2)]


def fit_and_saliency():
    step_of(model := linear())()
    model.fit(X, Y, batch_size=1, epochs=2, verbose=0, callbacks=[keras.callbacks.TerminateOnNaN()])
    for x in [tf.constant(X)] * 60:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        tape.gradient(y, x)


@pytest.mark.parametrize(
    "train", [eager_loop, traced_loop, loop_of_batches, session_loop, saved_loop, fit_and_saliency]
)
def test_a_loop_of_the_scripts_own_is_told_of_checkpoint_range(capsys, train):
    with safetrain.patch(checkpoint_dir="run"):
        train()
    said = [line for line in capsys.readouterr().err.splitlines() if "is being saved" in line]
    assert len(said) == (train not in (saved_loop, fit_and_saliency))
    assert all("test_unsaved.py" in line and ").range(epochs)" in line for line in said)


CHILDREN = """
import multiprocessing, sys

def train():
    import keras, numpy as np
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    begin = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: print("first epoch", file=sys.stderr))
    model.fit(np.ones((8, 2)), np.ones(8), verbose=0, callbacks=[begin])

if __name__ == "__main__":
    for target in (int, train):
        (child := multiprocessing.get_context(sys.argv[1]).Process(target=target)).start()
        child.join()
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_fit_in_a_child_says_so_before_it_trains(method):
    Path("train.py").write_text(CHILDREN)
    said = command("run", "--checkpoint-dir", "run", "train.py", method).stderr
    assert said.count("isn't saved") == 1 and said.index("child process isn't saved") < said.index("first epoch")


def test_another_program_that_does_the_work_is_named(monkeypatch, capsys):
    monkeypatch.setattr(other_programs, "_LEAST_CPU_SECONDS", -1)
    others, inner = other_programs.OtherPrograms(Path()), "print(flush=True); input()"
    outer = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}])"
    with subprocess.Popen([sys.executable, "-c", outer], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        script.stdout.readline()
        others.look(script.pid)
        others.look(script.pid)
        script.communicate(b"\n")
    assert capsys.readouterr().err.count(f"another program, `-c {inner}`") == 1
