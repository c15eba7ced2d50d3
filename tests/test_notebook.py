"""The bar, the interrupt button and `isolated` in a real Jupyter kernel."""

import pytest
from jupyter_client import KernelManager

SET_UP = """
import os, keras, numpy as np, safetrain
x = np.random.default_rng(0).normal(size=(64, 4))
def build():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model
trainer = safetrain.SafeTrainer(build(), jit=False)
"""


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, cell, interrupt_at=None):
        """Return what a cell printed, and the name of its error. The button is pressed once `interrupt_at` shows."""
        printed, waiting = [], [interrupt_at] * bool(interrupt_at)

        def show(message):
            if message["msg_type"] == "stream":
                printed.append(message["content"]["text"])
            if waiting and waiting[0] in "".join(printed):
                waiting.clear()
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(cell, output_hook=show, stop_on_error=False, timeout=120)
        return "".join(printed), reply["content"].get("ename")


@pytest.fixture
def notebook(tmp_path):
    manager = KernelManager()
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        notebook = Notebook(manager, client)
        assert notebook.run(SET_UP)[1] is None
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_kernel_shows_the_bar_survives_an_interrupt_and_isolates_a_cells_function(notebook):
    printed, error = notebook.run("trainer.fit(x, x[:, 0], batch_size=1, epochs=10**6)", interrupt_at="Epoch 3/")
    assert error == "KeyboardInterrupt"
    assert "\r64/64 ━━━━" in printed and "memory: " in printed

    # Stopped between steps, the optimizer and the metrics have counted the same ones.
    whole = "print(int(trainer.model.optimizer.iterations) % 64 == int(trainer.model.metrics[0].count) % 64)"
    assert notebook.run(whole) == ("True\n", None)
    assert notebook.run("print(trainer.fit(x, x[:, 0], batch_size=1, verbose=0).epoch)") == ("[0]\n", None)

    printed, error = notebook.run("""
@safetrain.isolated
def trial(epochs):
    return os.getpid(), safetrain.SafeTrainer(build()).fit(x, x[:, 0], epochs=epochs).epoch
pid, epochs = trial(2)
print(pid != os.getpid(), epochs)
""")
    assert error is None and "True [0, 1]\n" in printed and "Epoch 2/2" in printed


def test_the_extension_frees_what_an_interrupted_cell_was_holding(notebook):
    notebook.run("""
%load_ext safetrain
import tensorflow as tf, time, weakref
def train():
    global held
    rows = np.ones(2**23)
    held = weakref.ref(rows)
    print("training", flush=True)
    time.sleep(100)
""")
    assert notebook.run("train()", interrupt_at="training")[1] == "KeyboardInterrupt"
    assert notebook.run("print(held() is None)")[0] == "False\n"
    assert notebook.run("trainer.model.fit(x, x[:, 0], verbose=0); print(held() is None)")[0] == "True\n"
