"""What the trainer's benchmarks share: a fresh process for each figure, slopes, and Markdown tables."""

import contextlib
import multiprocessing
import os
import platform
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

MIB = 2**20
ROOT = Path(__file__).parents[1]

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.path.append(str(ROOT))  # for the examples


def fresh(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in a process that has imported TensorFlow and run nothing. What it prints is dropped."""
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    if sys.platform == "linux":
        context.set_forkserver_preload(["tensorflow", "keras"])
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


def heading(title: str, *columns: str) -> None:
    versions = f"TensorFlow {version('tensorflow')}, Keras {version('keras')}"
    print(f"\n{title}. {versions}, {os.cpu_count()} {platform.machine()} cores\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
