"""Batches that don't fit: the estimate of a step's peak, and a split fit beside an unsplit one.

python benchmarks/large_batches.py estimates
python benchmarks/large_batches.py fit [--without-dropout]
"""

import argparse
import time

from harness import MIB, fresh, heading, readings, row

BATCH_SIZES = {
    "resnet20": (128, 512),
    "mobilenet": (64, 256),
    "gpt": (32, 128),
    "bilstm": (256, 1024),
    "text_cnn": (256, 1024),
}
WAYS = ("model.fit", "unsplit", "split")
LIMIT = "1500MiB"
LARGE_BATCH, STEPS = 448, 16


def estimated_and_measured(name, batch_size):
    """Return the MiB that a step was estimated to take, and that three steps took above the level after tracing."""
    import keras
    from large_workloads import LARGE

    from safetrain import SafeTrainer, memory_usage
    from safetrain.tracing.footprint import Footprint

    work, levels = LARGE[name].at_batch_size(batch_size, 3), []
    trainer = SafeTrainer(work.model(), jit=False, memory_limit=None)
    level = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: levels.append(memory_usage() / MIB))
    with readings() as taken:
        trainer.fit(*work.data(), batch_size, callbacks=[level], verbose=0)
    (trace,) = trainer._runners.train("")._traces
    return Footprint(trace).need(trace.layout).total / MIB, max(mib for _, mib in taken) - levels[0]


def estimates(names):
    heading("A step's peak, in MiB", "model", "batch size", "estimated", "measured", "ratio")
    for name in names:
        for batch_size in BATCH_SIZES[name]:
            guess, truth = fresh(estimated_and_measured, name, batch_size)
            row(name, batch_size, f"{guess:,.0f}", f"{truth:,.0f}", f"{guess / truth:.2f}")


def train_gpt(way, steps, with_dropout):
    """Return the seconds of the fit and of a steady step, the peak in MiB, the rows in a part, and the weights."""
    import keras
    from large_workloads import LARGE

    from safetrain import SafeTrainer

    work = LARGE["gpt"].at_batch_size(LARGE_BATCH, steps)
    work = work if with_dropout else work.without_dropout()
    model, (x, y), ends = work.model(), work.data(), []
    trainer = model if way == "model.fit" else SafeTrainer(model, memory_limit=LIMIT if way == "split" else "auto")
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter()))
    started = time.perf_counter()
    with readings(every=0.005) as taken:
        trainer.fit(x, y, LARGE_BATCH, shuffle=False, callbacks=[clock], verbose=0)
    seconds, step = time.perf_counter() - started, (ends[-1] - ends[0]) / (len(ends) - 1)
    split = None if trainer is model else trainer.plan.split
    return seconds, step, max(mib for _, mib in taken), split.rows if split else LARGE_BATCH, model.get_weights()


def fits(ways, steps, with_dropout):
    title = f"gpt {'with' if with_dropout else 'without'} dropout, {steps} steps of {LARGE_BATCH} rows"
    heading(title, "way", "rows at once", "peak, MiB", "a step, s", "whole fit, s", "largest gap in a weight")
    first = None
    for way in ways:
        seconds, step, peak, rows, weights = fresh(train_gpt, way, steps, with_dropout)
        first = first or weights
        gap = max(abs(ours - theirs).max() for ours, theirs in zip(weights, first))
        row(way, rows, f"{peak:,.0f}", f"{step:.2f}", f"{seconds:.1f}", f"{gap:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("estimates").add_argument("--models", nargs="+", choices=BATCH_SIZES, default=BATCH_SIZES)
    fit = commands.add_parser("fit")
    fit.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    fit.add_argument("--steps", type=int, default=STEPS)
    fit.add_argument("--without-dropout", action="store_true")
    given = parser.parse_args()
    if given.command == "estimates":
        estimates(given.models)
    else:
        fits(given.ways, given.steps, not given.without_dropout)
