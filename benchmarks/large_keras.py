"""One of large.py's workers: it trains a workload with Keras, on any back end, an epoch for each line that it reads.

python benchmarks/large_keras.py WORKLOAD '{"compile": {...}, "trainer": {...}, "without": REWRITE}'
"""

import json
import sys
import time

import keras
from large_workloads import WORKLOADS


class Turns(keras.callbacks.Callback):
    """Prints each epoch's seconds, the first with tracing and compiling, and then waits for its next turn."""

    def __init__(self):
        super().__init__()
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        print(time.perf_counter() - self.started, flush=True)
        self.model.stop_training = not sys.stdin.readline()
        self.started = time.perf_counter()


if __name__ == "__main__":
    work, options = WORKLOADS[sys.argv[1]], json.loads(sys.argv[2])
    (x, y), owner = work.data(), work.model(**options.get("compile", {}))
    if "trainer" in options:
        import safetrain
        from safetrain.tracing.rewrites import catalogue

        catalogue.NAMES = tuple(each for each in catalogue.NAMES if each != options.get("without"))
        owner = safetrain.SafeTrainer(owner, **options["trainer"])
    # Some minutes' worth, for which `jit="auto"` plans.
    owner.fit(x, y, batch_size=work.batch_size, epochs=200, callbacks=[Turns()], verbose=0)
