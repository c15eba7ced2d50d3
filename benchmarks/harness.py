"""What the trainer's benchmarks share: a fresh process for each figure, slopes, and Markdown tables."""

import contextlib
import multiprocessing
import os
import platform
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

MIB = 2**20
ROOT = Path(__file__).parents[1]

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.path.append(str(ROOT))  # for the examples, and the programs that the tests share


def fresh(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in a process that has imported the libraries and run nothing. What it prints is dropped."""
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    if sys.platform == "linux":
        context.set_forkserver_preload(["tensorflow", "keras", "safetrain.trainer"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_quietly, function, *args).result()


def _quietly(function: Callable[..., Any], *args: Any) -> Any:
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        return function(*args)


def slope(samples: Sequence[float]) -> float:
    return statistics.linear_regression(range(len(samples)), samples).slope


def heap_mib() -> float:
    """The live heap, and the large tensors in oneDNN's pool, whose growth malloc may not see."""
    from safetrain._private.counters import tensor_pool
    from safetrain.memory import live_heap

    return (live_heap() + tensor_pool()[0]) / MIB


@contextlib.contextmanager
def readings(less: int = 0, every: float = 0.002) -> Iterator[list[tuple[float, float]]]:
    """Collect the seconds since the start and this process's MiB, `less` some bytes, from another thread."""
    from safetrain import memory_usage

    taken, done, start = [], threading.Event(), time.perf_counter()

    def watch() -> None:
        while not done.wait(every):
            taken.append((time.perf_counter() - start, (memory_usage() - less) / MIB))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield taken
    finally:
        done.set()
        watcher.join()


def one_round(ways: Mapping[Any, tuple[Any, ...]], number: int) -> dict[Any, Any]:
    """Run each way's function and arguments in a fresh process. Odd rounds go backwards, so that no way is favoured."""
    return {name: fresh(*ways[name]) for name in list(ways)[:: -1 if number % 2 else 1]}


def spread(samples: Sequence[float], digits: int = 1) -> str:
    """The median, and the range if there is one."""
    low, middle, high = (f"{of(samples):,.{digits}f}" for of in (min, statistics.median, max))
    return middle if len(samples) == 1 else f"{middle} ({low}–{high})"


def ratio(these: Sequence[float], those: Sequence[float]) -> float:
    """The median of the rounds' own ratios."""
    return statistics.median(this / that for this, that in zip(these, those))


def heading(title: str, *columns: str) -> None:
    versions = f"TensorFlow {version('tensorflow')}, Keras {version('keras')}"
    print(f"\n{title}. {versions}, {os.cpu_count()} {platform.machine()} cores\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
