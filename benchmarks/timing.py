"""One timed training run, under any Keras back end.

As a script it times Keras's own `fit` and prints JSON, which is how speed.py reaches another environment:

    KERAS_BACKEND=jax python benchmarks/timing.py WORKLOAD STEPS_PER_EXECUTION
"""

import json
import sys
import time
from typing import NamedTuple

import keras
import numpy as np
from workloads import WORKLOADS

# Some plans are hopeless, such as XLA's loop over a convolution on a CPU, and two epochs show that.
PATIENCE_SECONDS = 6


class Timing(NamedTuple):
    whole: float | None
    """Seconds from the call to its return."""
    step: float
    """Seconds a step, in the fastest epoch after the first: a shared machine only ever adds time."""


class EpochClock(keras.callbacks.Callback):
    def __init__(self, patience):
        super().__init__()
        self.started, self.ends, self.patience = time.perf_counter(), [], patience

    def on_epoch_end(self, epoch, logs=None):
        self.ends.append(time.perf_counter())
        if self.patience and epoch > 0 and self.ends[-1] - self.started > self.patience:
            self.model.stop_training = True


def timed(name, owner=lambda model: model, *, whole=True, verbose=0, **compile_args):
    """Time `owner(model).fit` on a workload. The data and the model are made before the clock starts.

    Unless `whole`, a slow run stops early, and the epochs that it skips count at its fastest epoch's time.
    """
    work = WORKLOADS[name]
    (x, y), model = work.data(), work.model(**compile_args)
    clock = EpochClock(None if whole else PATIENCE_SECONDS)
    owner(model).fit(x, y, batch_size=work.batch_size, epochs=work.epochs, callbacks=[clock], verbose=verbose)
    seconds, epoch = time.perf_counter() - clock.started, min(np.diff(clock.ends))
    return Timing(seconds + epoch * (work.epochs - len(clock.ends)), epoch / work.steps)


if __name__ == "__main__":
    print(json.dumps(timed(sys.argv[1], whole=False, steps_per_execution=int(sys.argv[2]))))
