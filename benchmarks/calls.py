"""Short runs, batch hooks, evaluating and predicting on small_mlp, beside Keras; and what looking on costs.

    python benchmarks/calls.py [--rounds 3] [--guard] [--watching]

Each figure is a first call in a fresh process, so tracing is counted. Only SafeTrainer draws its bar.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import keras
from harness import fresh, heading, one_round, ratio, row, spread
from workloads import WORKLOADS

import safetrain
from safetrain.watching import publishing, stalls

WORK = WORKLOADS["small_mlp"]


def batch_hook():
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: float(logs["loss"]))


CALLS = {
    "`fit`, 20 steps": lambda owner, x, y, verbose: owner.fit(x[:640], y[:640], verbose=verbose),
    "the same with a short last batch and validation": lambda owner, x, y, verbose: owner.fit(
        x[:700], y[:700], validation_split=0.1, verbose=verbose
    ),
    "`fit`, 4,000 steps with a per-batch callback": lambda owner, x, y, verbose: owner.fit(
        x, y, epochs=2, callbacks=[batch_hook()], verbose=verbose
    ),
    "`fit`, 5 epochs with validation": lambda owner, x, y, verbose: owner.fit(
        x, y, epochs=5, validation_split=0.2, verbose=verbose
    ),
    "`evaluate`, 2,000 steps": lambda owner, x, y, verbose: owner.evaluate(x, y, verbose=verbose),
    "`predict`, 2,000 steps": lambda owner, x, y, verbose: owner.predict(x, verbose=verbose),
    "`predict_on_batch`, one row, 2,000 calls": lambda owner, x, y, verbose: [
        owner.predict_on_batch(x[:1]) for _ in range(2000)
    ],
}


def seconds(name, ours):
    (x, y), model = WORK.data(), WORK.model()
    start = time.perf_counter()
    CALLS[name](safetrain.SafeTrainer(model) if ours else model, x, y, verbose=int(ours))
    return time.perf_counter() - start


def guard_cost(pairs=60):
    """Time one warm trainer with and without its guard in turn, as two XLA programs differ by more than that."""
    (x, y), trainer = WORK.data(), safetrain.SafeTrainer(WORK.model(), jit=True)
    seconds = {safetrain.MemoryGuard(limit): [] for limit in ("auto", None)}
    for turn in range(pairs + 1):
        for trainer._guard in list(seconds)[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            trainer.fit(x, y, epochs=3, verbose=0)
            seconds[trainer._guard].append(time.perf_counter() - start)
    return statistics.median(on / off for on, off in list(zip(*seconds.values()))[1:]) - 1


def watching_cost(pairs=60):
    """Time one warm trainer with and without the threads that look for stalls and write the status, in turn."""
    (x, y), trainer = WORK.data(), safetrain.SafeTrainer(WORK.model(), jit=True)
    folder, seconds = Path(tempfile.mkdtemp()), {True: [], False: []}
    ways = {True: (stalls.every, [lambda status, _: status.write(folder)]), False: (lambda *_: nullcontext(), [])}
    for turn in range(pairs + 1):
        for is_on in list(seconds)[:: 1 if turn % 2 else -1]:
            stalls.every, publishing.listeners[:] = ways[is_on]
            start = time.perf_counter()
            trainer.fit(x, y, epochs=6, verbose=0)
            seconds[is_on].append(time.perf_counter() - start)
    return statistics.median(on / off for on, off in list(zip(*seconds.values()))[1:]) - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--guard", action="store_true")
    parser.add_argument("--watching", action="store_true")
    args = parser.parse_args()
    if args.watching:
        print(f"Watching costs {fresh(watching_cost):+.1%} on small_mlp (median of 60 pairs of fits).")
    elif args.guard:
        print(f"The default guard costs {fresh(guard_cost):+.1%} on small_mlp (median of 60 pairs of fits).")
    else:
        heading("Seconds", "call", "SafeTrainer", "Keras", "speed")
        for name in CALLS:
            ways = {ours: (seconds, name, ours) for ours in (True, False)}
            rounds = [one_round(ways, number) for number in range(args.rounds)]
            ours, theirs = ([each[way] for each in rounds] for way in ways)
            row(name, spread(ours, 2), spread(theirs, 2), f"**{ratio(theirs, ours):.1f}×**")
