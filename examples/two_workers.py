"""Two workers on this machine, with one command: python examples/two_workers.py

Without TF_CONFIG it starts itself twice, on loopback. With TF_CONFIG it is one worker, as on a cluster.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys


def work():
    import keras
    import numpy as np
    import tensorflow as tf

    import safetrain

    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(4, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

    # Every worker opens the same data, and gathers only its half of each batch of 64.
    x = np.random.default_rng(0).normal(size=(4001, 20))
    safetrain.SafeTrainer(model).fit(x, x[:, :4].argmax(axis=1), batch_size=64, epochs=5, validation_split=0.1)


def loopback_cluster(workers):
    """Return each worker's TF_CONFIG, on ports that are free now."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(workers)]
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]}
    return [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(workers)]


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        work()
    else:
        started = [
            subprocess.Popen([sys.executable, __file__], env={**os.environ, "TF_CONFIG": config})
            for config in loopback_cluster(2)
        ]
        sys.exit(any([process.wait() for process in started]))  # noqa: C419 (waits for both)
