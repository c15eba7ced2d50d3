"""What the checks of a Mac and of a GPU share: the check that training is flat, and the report."""

import sys

import numpy as np

import safetrain
from safetrain import info
from safetrain.memory import format_size, gpu_memory, memory_usage

MIB = 2**20


def training_is_flat():
    import keras

    x = np.random.default_rng(0).random((32_768, 100))
    model = keras.Sequential([keras.Input((100,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(2)])
    model.compile("adam", "mse")
    levels = []
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: levels.append(memory_usage() + (gpu_memory() or 0))
    )
    with safetrain.SafeTrainer(model) as trainer:
        trainer.fit(x, x[:, :2], batch_size=1024, epochs=30, callbacks=[record], verbose=0)
        rise = min(levels[20:]) - min(levels[10:20])
        return rise < 32 * MIB, f"{format_size(rise)} more after 10 epochs. {trainer.plan}"


def run(checks):
    """Print a line for each check, and return how many failed."""
    failures = 0
    for check in checks:
        try:
            passed, detail = check()
        except Exception as error:
            passed, detail = False, repr(error)
        verdict = "skipped" if passed is None else "ok" if passed else "FAILED"
        failures += verdict == "FAILED"
        print(f"{verdict:<8}{check.__name__.replace('_', ' ')}: {detail}", flush=True)
    return failures


def main(checks):
    print("```", info.report(), "", sep="\n", flush=True)
    failures = run(checks)
    print("```")
    sys.exit(1 if failures else 0)
