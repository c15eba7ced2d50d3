"""From the checked arguments of `fit` to a loop that is ready to train."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from safetrain import activity
from safetrain.data.inputs import open_feed, seed_of_fit
from safetrain.loop.callback_list import callback_list
from safetrain.loop.callback_model import model_for_callbacks
from safetrain.loop.fit import Fit
from safetrain.loop.fit_arguments import FitArguments
from safetrain.loop.room import require_room
from safetrain.loop.signals import Signals
from safetrain.loop.start import FreshStart, ResumedStart
from safetrain.loop.status import LoopStatus
from safetrain.loop.stops import Stops
from safetrain.loop.validation import Validation
from safetrain.memory import MemoryGuard
from safetrain.memory.guard import watching
from safetrain.resume.backups import warn_if_best_is_at_risk
from safetrain.resume.checkpointer import Checkpointer
from safetrain.resume.replay import Replay
from safetrain.resume.run import Run
from safetrain.resume.series import Series
from safetrain.steps.runners import Runners


@contextlib.contextmanager
def open_fit(
    given: FitArguments, runners: Runners, series: Series, guard: MemoryGuard, on_traced: Callable[[], None]
) -> Iterator[Fit]:
    """Open the data and take over the signals, for the length of the block."""
    runner, workers, held_out = given.runner, given.runner.workers, given.held_out
    host = model_for_callbacks(runners, given.callbacks)
    with activity.running("fit"), workers.watching_peers(), runner.as_compiled(), contextlib.ExitStack() as stack:
        seed = _shuffle_seed(given, series)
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
        warn_if_best_is_at_risk(callbacks.callbacks, series.options)
        run = Run(host, runners, active, feeds, callbacks, given.epochs, given.settings(), seed)

        checkpointer = Checkpointer(series, run)
        checkpointer.require_agreement()
        require_room(guard, sum(each.source.memory().for_reading for each in feeds), runners.model, runner)
        stack.enter_context(watching(guard, LoopStatus(feeds)))
        signals = stack.enter_context(Signals(terminations=series.store is not None))
        stops = Stops(guard, signals, workers, checkpointer)
        kind = ResumedStart if series.resuming else FreshStart
        start = kind(run, validation, checkpointer, Replay(stops.answer_signals), on_traced)
        yield Fit(run, start, validation, checkpointer, stops)


def _shuffle_seed(given: FitArguments, series: Series) -> int:
    """Return the checkpoint's seed, or a new one; among workers, the chief's."""
    seed = seed_of_fit(given.data, given.batching, given.seed)
    return given.runner.workers.exchange(series.resuming.state["seed"] if series.resuming else seed)[0]
