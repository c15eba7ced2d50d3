"""The one callback by which a fit in Keras's own loop has the memory limit, checkpoints by epoch, and a status."""

import contextlib
import dataclasses
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras
import tensorflow as tf

from safetrain import activity, costs
from safetrain._private import editions, keras_methods
from safetrain._private.editions import kinds
from safetrain._private.intercepts import intercepted
from safetrain.data import cache_locks
from safetrain.errors import MemoryLimitError
from safetrain.fallback.keras_run import Unread, keras_run
from safetrain.leaks import Baseline
from safetrain.memory import MemoryGuard
from safetrain.memory.guard import check_with_cause
from safetrain.messages import tell
from safetrain.resume import callback_state, exactness
from safetrain.resume.checkpointer import Checkpointer
from safetrain.resume.identity import Description
from safetrain.resume.ledger import Turn
from safetrain.resume.position import Position
from safetrain.resume.run import Run
from safetrain.resume.taking_up import TakingUp
from safetrain.resume.writes import saving_models_whole
from safetrain.state import building
from safetrain.watching.progress import Progress, history_of
from safetrain.watching.publishing import published
from safetrain.watching.stalls import Stalls


@dataclasses.dataclass(frozen=True)
class Earlier:
    """What an attempt in our own loop has left."""

    description: Description | None = None
    """The fit's, from before any hook had run."""
    hooks: Collection[str] = ()
    """The hooks that have fired, and mustn't fire again."""
    on_accepted: Callable[[], None] = lambda: None
    """To be called once Keras has accepted the arguments, before any hook."""


def fit_in_keras(model: Any, args: Any, kwargs: Any, turn: Turn, guard: MemoryGuard, earlier: Earlier) -> Any:
    """Call Keras's own `fit`, from the epoch of this fit's checkpoint if it has one."""
    edition = editions.of(model)
    (bound := inspect.signature(fit := keras_methods.own("fit", edition)).bind(model, *args, **kwargs)).apply_defaults()
    given = bound.arguments
    own_list = given["callbacks"] if isinstance(given["callbacks"], kinds.callback("CallbackList")) else None
    callbacks = list(own_list.callbacks) if own_list else _flat(given["callbacks"])
    if not (own_list or any(isinstance(each, kinds.callback("History")) for each in callbacks)):
        callbacks.append(edition.keras.callbacks.History())
    with activity.running("fit"), contextlib.ExitStack() as stack:
        for data in (given["x"], given["validation_data"]):
            if isinstance(data, tf.data.Dataset):
                cache_locks.remove_stale(data)
        saver = turn.options.directory and _Saver(keras_run(model, given, callbacks, stack), turn, earlier, stack)
        keeper = _Keeper(model, given, saver or None, guard, _Muted(callbacks, earlier.hooks, stack))
        keeper.on_accepted = earlier.on_accepted
        stack.enter_context(saving_models_whole(edition))
        stack.enter_context(published(keeper.progress, turn.series.name, turn.own_directory, guard))
        stack.enter_context(Stalls(keeper.progress, is_keras=True).watching())
        stack.enter_context(costs.part("callbacks"))  # all that the user's code writes is the fit's
        given["initial_epoch"] = saver.first_epoch if saver else given["initial_epoch"]
        given["callbacks"] = own_list or [*callbacks, keeper]  # the last, so that it saves what the others have done
        if own_list:
            keeper.set_params(getattr(own_list, "params", None) or {})
            own_list.callbacks.append(keeper)
            stack.callback(own_list.callbacks.remove, keeper)
        return fit(*bound.args, **bound.kwargs)


def _flat(callbacks: Any) -> list[Any]:
    return keras.tree.flatten(callbacks) if callbacks else []


class _Muted:
    """The first hooks of the user's callbacks, where they have already fired in our loop."""

    def __init__(self, callbacks: list[Any], hooks: Collection[str], stack: contextlib.ExitStack) -> None:
        of_keras = kinds.callback("History", "ProgbarLogger")
        self._callbacks = [each for each in callbacks if not isinstance(each, of_keras)]
        self._hooks, self._undo = set(hooks), stack.enter_context(contextlib.ExitStack())

    def mute(self, hook: str = "") -> None:
        """Give the last hook back, and silence the next if it has fired."""
        self._undo.close()
        for attributes in [each.__dict__ for each in self._callbacks if hook in self._hooks]:
            if hook in attributes:
                self._undo.callback(attributes.__setitem__, hook, attributes[hook])
            else:
                self._undo.callback(attributes.pop, hook)
            attributes[hook] = lambda *_, **__: None
        self._hooks.discard(hook)


class _Keeper(editions.EitherCallback):
    """The callback. It has no hook for a batch's end, which would make Keras wait for each step's logs."""

    on_accepted: Callable[[], None]

    def __init__(self, model: Any, given: Any, saver: "_Saver | None", guard: MemoryGuard, muted: _Muted) -> None:
        super().__init__()
        self._saver, self._guard, self._muted, self._baseline = saver, guard, muted, Baseline()
        self._counters = [types.SimpleNamespace(step=0), types.SimpleNamespace(step=0)]
        first = saver.first_epoch if saver else given["initial_epoch"]
        self.progress = Progress(given["epochs"], self._counters, first, history=lambda: history_of(model))
        self.progress.title = model.name
        held_out = given["validation_data"]
        is_open = isinstance(held_out, Iterator) or (
            isinstance(held_out, tf.data.Dataset) and held_out.cardinality() < 0
        )
        self.progress.validation_may_be_endless = bool(is_open) and not given["validation_steps"]
        muted.mute("on_train_begin")

    def set_params(self, params: Any) -> None:
        super().set_params(params)
        self.on_accepted()

    def on_train_begin(self, logs: Any = None) -> None:
        self._muted.mute()
        if self._saver:
            self._saver.begin()
        self._muted.mute("on_epoch_begin")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._muted.mute()
        self.progress.begin_epoch(epoch, self.params.get("steps"))
        self._check_memory()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._counters[0].step = batch
        self._check_memory()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._counters[1].step = batch
        self._check_memory()

    def on_test_end(self, logs: Any = None) -> None:
        self.progress.end_validation()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._counters[0].step += 1
        if self._saver:
            self._saver.end_epoch(epoch, self._counters[0].step, logs or {})

    def _check_memory(self) -> None:
        try:
            check_with_cause(self._guard, self._baseline.likely_cause)
        except MemoryLimitError as error:
            path = self._saver and self._saver.latest
            saved = f" The run is saved in {path}. Run it again to resume." if path else ""
            raise MemoryLimitError(f"Training stopped in epoch {self.progress.epoch + 1}. {error}{saved}") from None


class _Saver:
    """The checkpoints of a fit that Keras runs. Making it finds the fit's series, and may refuse the fit."""

    def __init__(self, run: Run, turn: Turn, earlier: Earlier, stack: contextlib.ExitStack) -> None:
        self._run, self._stack, self._input = run, stack, run.feed.source
        self._checkpointer = checkpointer = Checkpointer(turn, run, seed=0)
        assert checkpointer.identity is not None
        checkpointer.identity.description = earlier.description or checkpointer.identity.description
        if not all(isinstance(each, Unread) and each.is_described for each in run.sources.values()):
            checkpointer.identity.doubt = "its data can't be compared with the finished one's"
        checkpointer.find()
        self._taking_up = TakingUp(turn) if turn.series.resuming else None
        self.latest = turn.series.resuming and turn.series.resuming.path
        self._at, self._has_drawn = Position(run.epochs.start), False
        stack.enter_context(checkpointer.noting_files())
        self._before_the_hooks = stack.enter_context(contextlib.ExitStack())
        if self._taking_up:
            self._find_the_epoch(self._taking_up)
        stack.enter_context(intercepted("an op's seeds are chosen", self._note_a_draw))

    @property
    def first_epoch(self) -> int:
        return self._run.epochs.stop if self._at.stopped else self._at.epoch

    def begin(self) -> None:
        """Restore any checkpoint. Call it after the other callbacks' `on_train_begin`, which resets them."""
        self._before_the_hooks.close()
        alterations = self._stack.enter_context(self._checkpointer.watching())
        if taking_up := self._taking_up:
            state, callbacks = taking_up.checkpoint.state, self._run.callbacks.callbacks
            with self._scope():
                alterations.trace_as_saved(state, self._build)
                taking_up.check(self._run.runners.tracked(), taking_up.match.doubts)
            self._replay()
            self._checkpointer.restore_files()
            alterations.restore(state, taking_up.match)
            taking_up.load(self._run.runners.tracked())
            callback_state.restore(callbacks, state["callbacks"])
            if Position.from_stored(state["position"]).stopped and not self._at.stopped:
                callback_state.go_on_after_stopping(callbacks, afresh=bool(taking_up.changes))
            self._checkpointer.note_trained()
            self._announce(state)
            self._note_any_ending()
        self._checkpointer.announce()

    @costs.timed("saving")
    def end_epoch(self, epoch: int, steps: int, logs: dict[str, Any]) -> None:
        model = self._run.model
        plain = {name: float(each) for name, each in logs.items() if isinstance(each, (int, float))}
        self._at = Position(epoch + 1, None, self._at.steps + steps, self._run.workers.any(model.stop_training), plain)
        if self._has_drawn:
            self._checkpointer.warn(["its step has stateful random ops, which Keras's own loop can't put back"])
        if self._checkpointer.is_due_after(self._at):
            self.latest = self._checkpointer.save(self._at)
        self._note_any_ending()

    def _note_any_ending(self) -> None:
        if self._at.is_finished(self._run.epochs):
            self._stack.enter_context(self._checkpointer.ending(self._at))

    def _find_the_epoch(self, taking_up: TakingUp) -> None:
        state, match = taking_up.checkpoint.state, taking_up.match
        at = Position.from_stored(state["position"])
        stays_stopped = at.stopped and not (at.is_in_epoch or taking_up.changes or match.is_more_patient)
        self._at = Position(at.epoch, None, at.steps, stays_stopped)
        self._before_the_hooks.enter_context(
            callback_state.continuing_logs(
                self._run.callbacks.callbacks, state["callbacks"], is_finished=self._at.is_finished(self._run.epochs)
            )
        )

    def _scope(self) -> contextlib.AbstractContextManager[Any]:
        strategy = getattr(self._run.model, "distribute_strategy", None)
        return strategy.scope() if isinstance(strategy, tf.distribute.Strategy) else contextlib.nullcontext()

    def _build(self) -> None:
        assert self._taking_up is not None
        layers = list(self._run.runners.tracked().layers.values())
        building.build(layers, self._taking_up.checkpoint.state.get("built for", []))

    def _replay(self) -> None:
        if isinstance(source := self._input, Unread) and source.can_be_replayed:
            keras_methods.skip_epochs(self._at.epoch - self._run.epochs.start, reading=source.must_be_read_again)

    def _announce(self, state: dict[str, Any]) -> None:
        run, checkpointer = self._run, self._checkpointer
        is_finished = self._at.is_finished(run.epochs)
        if run.workers.is_chief:
            doing = (
                "this fit has already finished, so its result is restored" if is_finished else f"resuming {self._at}"
            )
            tell(f"{doing}, from {self.latest}")
        if not is_finished:
            checkpointer.warn(state.get("inexact", ()))
            checkpointer.warn(exactness.on_resuming(run, state, checkpointer.data_order, is_underway=False))
            if state["position"]["step"] is not None:
                checkpointer.warn(["it was saved in mid-epoch, and Keras's own loop can only begin that epoch again"])
            if state.get("alterations", {}).get("flags") and not state["alterations"]["compile"]:
                checkpointer.warn(["a callback has set `trainable`, which Keras's own loop sees only after a restart"])

    def _note_a_draw(self, choose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        self._has_drawn = self._has_drawn or any(name.endswith("train_step") for name in names)
        return choose(*args, **kwargs)
