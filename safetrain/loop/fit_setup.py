"""From the checked arguments of `fit` to a loop that is ready to train."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

from safetrain import activity
from safetrain.data.inputs import open_feed, seed_of_fit
from safetrain.data.layout import Layout
from safetrain.loop.blocks import first_layouts
from safetrain.loop.callback_list import callback_list
from safetrain.loop.callback_model import model_for_callbacks
from safetrain.loop.fit import Fit
from safetrain.loop.fit_arguments import FitArguments
from safetrain.loop.resumed_start import ResumedStart
from safetrain.loop.room import require_room
from safetrain.loop.signals import Signals
from safetrain.loop.start import FreshStart
from safetrain.loop.status import LoopStatus
from safetrain.loop.stops import Stops
from safetrain.loop.validation import Validation
from safetrain.memory import MemoryGuard
from safetrain.memory.guard import watching
from safetrain.resume.backups import warn_if_best_is_at_risk
from safetrain.resume.checkpointer import Checkpointer
from safetrain.resume.ledger import Turn
from safetrain.resume.replay import Replay
from safetrain.resume.run import Run
from safetrain.steps.runners import Runners
from safetrain.watching.progress import Progress, history_of
from safetrain.watching.publishing import published


@contextlib.contextmanager
def open_fit(
    given: FitArguments, runners: Runners, turn: Turn, guard: MemoryGuard, on_traced: Callable[[], None]
) -> Iterator[Fit]:
    """Open the data, find the fit's checkpoint and take over the signals, for the length of the block."""
    runner, workers, held_out = given.runner, given.runner.workers, given.held_out
    host = model_for_callbacks(runners, given.callbacks)
    with activity.running("fit"), workers.watching_peers(), runner.as_compiled(), contextlib.ExitStack() as stack:
        seed = workers.exchange(seed_of_fit(given.data, given.batching, given.seed))[0]
        feed = stack.enter_context(open_feed(given.data, dataclasses.replace(given.batching, seed=seed)))
        active, feeds, validation = [runner], [feed], None
        if held_out:
            active.append(held_out.runner)
            feeds.append(
                stack.enter_context(open_feed(held_out.data, dataclasses.replace(held_out.batching, seed=seed)))
            )
            validation = Validation(held_out.runner, feeds[1], held_out.frequency, held_out.own_evaluate)
        params = {"verbose": given.verbose, "epochs": given.epochs.stop, "steps": feed.steps}
        callbacks = callback_list(given.callbacks, host, workers, history=True, **params)
        warn_if_best_is_at_risk(callbacks.callbacks, turn.options)
        run = Run(host, runners, active, feeds, callbacks, given.epochs, given.settings(), given.validation_settings())

        checkpointer = Checkpointer(turn, run, seed)
        require_room(guard, sum(each.source.memory().for_reading for each in feeds), runners.model, runner)
        stack.enter_context(watching(guard, LoopStatus(feeds)))
        signals = stack.enter_context(Signals(terminations=checkpointer.is_saved))
        stops = Stops(guard, signals, workers, checkpointer)
        progress = Progress(given.epochs.stop, feeds, given.epochs.start, history=functools.partial(history_of, host))
        progress.title = host.name
        progress.validation_may_be_endless = validation is not None and validation.feed.steps is None
        stack.enter_context(stops.ending_stalls(progress, feeds))
        replay = Replay(stops.answer_signals)
        layouts = _read_and_find(run, checkpointer, replay)
        stack.enter_context(published(progress, turn.series.name, turn.own_directory, guard))
        kind = ResumedStart if checkpointer.series.resuming else FreshStart
        start = kind(run, layouts, validation, checkpointer, replay, on_traced)
        yield Fit(run, start, validation, checkpointer, stops, progress)


def _read_and_find(run: Run, checkpointer: Checkpointer, replay: Replay) -> list[Layout]:
    """Read the first batches, which help to tell the fit from others, and find its series. Return their layouts."""
    # Such a shuffle must first catch up with the fits that were restored, unless this one is only restored too.
    if is_behind := any(feed.source.outside_state().was_read for feed in run.feeds):
        checkpointer.find()
        if not ((match := checkpointer.series.match) and match.is_same and match.is_finished(run.epochs.stop)):
            for feed in run.feeds:
                feed.source.replay_skipped_epochs(replay)
    run.feed.start_at(run.epochs.start)
    layouts = first_layouts(run.feed, "x")
    if not is_behind:
        if checkpointer.identity:
            checkpointer.identity.note_first_batches()
        checkpointer.find()
    return layouts
