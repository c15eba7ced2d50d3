"""Removes what a killed run has left of a `cache(path)`. TensorFlow would refuse to write that cache ever again."""

import contextlib
import glob
import os
import time

import psutil
import tensorflow as tf

from safetrain._private import datasets

_SECONDS_TO_SEE_A_WRITE = 0.5


def remove_stale(dataset: tf.data.Dataset) -> None:
    """Remove each unfinished cache of a pipeline, unless some process is still writing it."""
    for prefix in filter(None, map(datasets.cache_file, datasets.stages(dataset))):
        locks = glob.glob(f"{glob.escape(prefix)}_[0-9]*.lockfile")
        parts = [each for lock in locks for each in glob.glob(f"{glob.escape(lock.removesuffix('.lockfile'))}.*")]
        if parts and not _are_open(parts) and not _are_changing(parts):
            for part in sorted(parts, key=locks.__contains__):
                with contextlib.suppress(OSError):  # then TensorFlow's own error names the lock
                    os.remove(part)


def _are_open(paths: list[str]) -> bool:
    wanted = set(map(os.path.realpath, paths))
    processes = psutil.process_iter(["open_files"])
    return any(each.path in wanted for process in processes for each in process.info["open_files"] or ())


def _are_changing(paths: list[str]) -> bool:
    """Look for a writer on another machine."""
    try:
        before = [os.path.getsize(path) for path in paths]
        time.sleep(_SECONDS_TO_SEE_A_WRITE)
        return before != [os.path.getsize(path) for path in paths]
    except OSError:
        return True
