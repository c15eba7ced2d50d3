"""One pass over an epoch's batches, block by block. Training, evaluating and predicting all run through here."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safetrain.data.chunks import Chunk
from safetrain.data.feed import Feed
from safetrain.data.layout import STACK_BATCHES
from safetrain.loop.batch_hooks import BatchHooks
from safetrain.steps.base import Logs, Moment
from safetrain.steps.runner import Runner
from safetrain.variables import remember


class Block(NamedTuple):
    """The steps that have run in one call into TensorFlow."""

    steps: int
    logs: Logs
    stopping: bool
    """Whether a callback, on any worker, has asked to stop."""


def run_blocks(
    feed: Feed,
    runner: Runner,
    hooks: BatchHooks,
    *,
    stopped: Callable[[], bool],
    run: Callable[[Chunk], Logs] | None = None,
    bound: Callable[[], int | None] = lambda: None,
) -> Iterator[Block]:
    """Yield each block once it has run, when the state is whole.

    A block ends wherever a hook would look.

    Args:
        stopped: Tells whether a callback has asked to stop.
        run: Runs a chunk and returns its logs; by default, the last step's.
        bound: Returns the most steps that the next block may hold.
    """
    watched, stride = bool(hooks.watchers), runner.batch_rules.steps_per_execution
    workers, behaviour = runner.workers, runner.batch_rules.behaviour
    agree = workers.steps_to_run if workers.count > 1 else None
    runner.begin_pass(hooks.watcher_name)
    logs: Logs = {}
    stopping = stopped()  # as in Keras, a stop that was asked for before the epoch still lets one execution run
    while True:
        to_hook = stride - feed.step % stride if watched or stopping else STACK_BATCHES
        most = min(runner.pace, to_hook, bound() or to_hook)
        chunk = feed.take(most, singly=watched and stride == 1, agree=agree)
        if chunk is None:
            break
        if (first := feed.step - chunk.steps) % stride == 0:
            hooks.begin(first)
        if watched:
            runner.refresh(Moment.STEP)
        hooks.begin_block(first)
        undo = remember(runner.variables(written=True)) if hooks.alarms and chunk.steps > 1 else None
        logs = (run or runner.run)(chunk)
        if hooks.is_alarming(logs):
            hooks.watch_for_alarms()
            watched = True
            if undo:  # so as to stop at the very step at which Keras would
                undo()
                feed.give_back(chunk)
                continue
        del undo
        steps = chunk.steps
        del chunk  # so that its memory serves the next
        shared = dict(logs)
        if feed.step % stride == 0:
            hooks.end(feed.step - 1, shared)
        hooks.end_block(feed.step - 1, steps, shared)
        stopping = workers.any(stopped())
        yield Block(steps, logs, stopping)
        if stopping and feed.step % stride == 0:
            return
    if feed.step % stride:
        hooks.end(feed.step - 1 + (0 if behaviour.cuts_executions else -feed.step % stride), dict(logs))
    elif feed.ran_out and (feed.source.batches is None or (feed.cap and behaviour.runs_out)):
        hooks.begin(feed.step)  # Keras learns only after this hook that the data has ended


def first_layouts(feed: Feed, name: str) -> list[Any]:
    """Return the layouts of a feed's first batches, or raise ValueError if the argument `name` has none."""
    if layouts := feed.layouts():
        return layouts
    raise ValueError(
        f"`{name}` is empty: it gave no batches. A generator may be used up, or "
        "batch(drop_remainder=True) may have dropped the only batch."
    )
