"""Why a run would not resume to the very weights that it would have reached."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from safetrain._private import graphs
from safetrain.data.datasets import DatasetSource, history_of
from safetrain.data.pipeline_info import PipelineInfo
from safetrain.data.py_datasets import PyDatasetSource
from safetrain.messages import warn
from safetrain.resume.run import Run


def warn_inexact(reason: str) -> None:
    warn(f"This fit can be resumed, but not exactly: {reason}.")


def at_the_start(run: Run, read_by_callbacks: Sequence[tf.data.Dataset]) -> Iterator[str]:
    """Yield what shows in the traced steps and the data, each as the end of a sentence with its fix."""
    yield from filter(None, (feed.source.why_inexact() for feed in run.feeds))
    ops = (op for runner in run.active for trace in runner.traces for op in graphs.all_ops(trace.function.graph))
    if drawing := next(filter(graphs.draws_statefully, ops), None):
        yield (
            f"its step draws with the stateful op {drawing.type}, whose state no checkpoint can hold. "
            "Draw with keras.random or a tf.random.Generator"
        )
    training, validation = [*(feed.source for feed in run.feeds), None][:2]
    if isinstance(validation, DatasetSource):
        if run.feeds[1].cap and run.feeds[1].cap != validation.batches and validation.moved_by_prefetching:
            yield "its validation data is shuffled or augmented, and is read only in part. Drop either"
        if isinstance(training, DatasetSource):
            ours, theirs = training.info, validation.info
            # Where each pass is an epoch, the two take turns at a shuffle, and a resumed run takes the same turns.
            takes_turns = not (run.feed.cap or ours.shuffles_lazily or theirs.shuffles_lazily)
            if _share(ours.written, theirs.written) or (_share(ours.reshuffles, theirs.reshuffles) and not takes_turns):
                yield "training and validation draw from one shuffle, or one layer that augments. Give each its own"
    kept = [part for feed in run.feeds if isinstance(feed.source, DatasetSource) for part in _state(feed.source.info)]
    if kept and any(_share(kept, _state(PipelineInfo(dataset))) for dataset in read_by_callbacks):
        yield "a callback reads the fit's own shuffled or augmented data set, and so moves it on. Build it another"


def at_a_save(run: Run, python: dict[str, Any], data: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yield what shows only in what has changed."""
    for (name, source), state in zip(run.sources.items(), data, strict=False):
        if isinstance(source, PyDatasetSource) and source.changes_when_read and source.has_worker_threads:
            yield "its PyDataset draws random numbers in several threads. Pass workers=1, or use_multiprocessing=True"
        elif isinstance(source, PyDatasetSource) and source.changes_when_read and source.is_read_in_turn and not state:
            yield "its PyDataset draws random numbers, and its batches aren't dense arrays. Save at the ends of epochs"
        elif isinstance(source, DatasetSource) and name in python and source.sees_changes_within_a_pass():
            yield (
                "its data set reads a variable that changes within a pass, and prefetching sees that late. "
                "Change it between the epochs of a finite data set, or read it in the model"
            )


def on_resuming(run: Run, saved: dict[str, Any], present: dict[str, Any], *, is_underway: bool) -> Iterator[str]:
    """Yield what shows only beside a checkpoint."""
    if saved.get("orders", present["orders"]) != present["orders"]:
        yield "its data set lists its files or rows in another order now. Pass `seed` where it is made"
    elif saved.get("shuffle seeds", present["shuffle seeds"]) != present["shuffle seeds"]:
        yield "its data set shuffles with another seed now. Pass the same one each time"
    surveys = [feed.source.info for feed in run.feeds if isinstance(feed.source, DatasetSource)]
    if is_underway and any(history_of(shuffle).was_read for info in surveys for shuffle in info.reshuffles):
        yield "its data set has been read in this process already, which has moved its shuffle on. Build it anew"


def _state(info: PipelineInfo) -> list[Any]:
    return [*info.reshuffles, *info.written]


def _share(some: Sequence[Any], others: Sequence[Any]) -> bool:
    return not set(map(id, some)).isdisjoint(map(id, others))
