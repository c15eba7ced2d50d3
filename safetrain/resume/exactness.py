"""Why a run would not resume to the very weights that it would have reached."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from safetrain.data.datasets import outside_state_of
from safetrain.data.pipeline_info import PipelineInfo
from safetrain.data.source import OutsideState
from safetrain.messages import warn
from safetrain.resume.run import Run


def warn_inexact(reason: str, what: str = "fit") -> None:
    warn(f"This {what} can be resumed, but not exactly: {reason}.")


def at_the_start(run: Run, read_by_callbacks: Sequence[tf.data.Dataset]) -> Iterator[str]:
    """Yield what shows in the traced steps and the data, each as the end of a sentence with its fix."""
    yield from filter(None, (feed.source.why_inexact() for feed in run.feeds))
    yield from filter(None, (runner.why_inexact() for runner in run.active))
    ours, *others = states = [feed.source.outside_state() for feed in run.feeds]
    for theirs, feed in zip(others, run.feeds[1:], strict=True):
        if feed.cap and feed.cap != feed.source.batches and theirs.moved_by_prefetching:
            yield "its validation data is shuffled or augmented, and is read only in part. Drop either"
        # Where each pass is an epoch, the two take turns at a shuffle, and a resumed run takes the same turns.
        takes_turns = not (run.feed.cap or ours.shuffles_lazily or theirs.shuffles_lazily)
        if _overlap(ours.written, theirs.written) or (_overlap(ours.shuffles, theirs.shuffles) and not takes_turns):
            yield "training and validation draw from one shuffle, or one layer that augments. Give each its own"
    moved = [part for state in states for part in _moved_by_reading(state)]
    of_callbacks = (outside_state_of(PipelineInfo(dataset)) for dataset in read_by_callbacks)
    if moved and any(_overlap(moved, _moved_by_reading(state)) for state in of_callbacks):
        yield "a callback reads the fit's own shuffled or augmented data set, and so moves it on. Build it another"


def at_a_save(run: Run, python: dict[str, Any]) -> Iterator[str]:
    """Yield what shows only in the changes of Python state that a checkpoint is to hold."""
    yield from filter(None, (source.why_inexact(has_changed=name in python) for name, source in run.sources.items()))


def data_order(run: Run) -> dict[str, Any]:
    """Return a checkpoint's entries on the order of the data. Another one makes a resume inexact, but no other run."""
    identities = [source.identity() for source in run.sources.values()]
    seeds = [seeds for each in identities for seeds in each.shuffle_seeds]
    return {"orders": [each.order for each in identities], "shuffle seeds": seeds}


def on_resuming(run: Run, saved: dict[str, Any], present: dict[str, Any], *, is_underway: bool) -> Iterator[str]:
    """Yield what shows only beside a checkpoint."""
    if saved.get("orders", present["orders"]) != present["orders"]:
        yield "its data set lists its files or rows in another order now. Pass `seed` where it is made"
    elif saved.get("shuffle seeds", present["shuffle seeds"]) != present["shuffle seeds"]:
        yield "its data set shuffles with another seed now. Pass the same one each time"
    if is_underway and any(feed.source.outside_state().was_read for feed in run.feeds):
        yield "its data set has been read in this process already, which has moved its shuffle on. Build it anew"


def _moved_by_reading(state: OutsideState) -> list[Any]:
    return [*state.shuffles, *state.written]


def _overlap(some: Sequence[Any], others: Sequence[Any]) -> bool:
    return not set(map(id, some)).isdisjoint(map(id, others))
