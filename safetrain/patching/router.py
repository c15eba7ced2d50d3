"""The way of a patched call: to its model's kept trainer, or back to Keras."""

import contextlib
import contextvars
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from safetrain import costs, marks
from safetrain._private import editions, keras_methods
from safetrain.fallback import attempt as attempts
from safetrain.fallback.keras_fit import Earlier, fit_in_keras
from safetrain.fallback.keras_run import workers_of
from safetrain.fallback.telling import once_keras_has_traced
from safetrain.loop.fit_arguments import FitArguments
from safetrain.memory import MemoryGuard
from safetrain.patching import children, short_fits
from safetrain.patching.journal import Journal
from safetrain.resume.identity import Description
from safetrain.resume.ledger import Ledger, Turn, is_covered
from safetrain.resume.series import checkpoint_options
from safetrain.trainer import SafeTrainer

_ATTRIBUTE = "_safetrain_trainer"
_OF_CHECKPOINTS = ("checkpoint_dir", "checkpoint_every", "resume")
_is_in_keras = contextvars.ContextVar("is_in_keras", default=False)


class KeptTrainer(SafeTrainer):
    """The one trainer of a patched model. Its fits share a directory with all those of the process.

    The model holds it, so that the two die together. Keras's saving passes it by, and a copy of the model has none.
    """

    description: Description | None = None
    """That of a fit which has just failed, if it had come so far."""

    def __init__(self, model: keras.Model, router: "Router") -> None:
        super().__init__(model, **router.options)
        self.router, self.lock = router, threading.RLock()
        self._quick_work = 0.0

    @staticmethod
    def of(model: keras.Model) -> "KeptTrainer | None":
        return vars(model).get(_ATTRIBUTE)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def call(self, name: str, args: Any, kwargs: Any) -> Any:
        self.description = None
        return self._ours(name)(*args, **kwargs)

    @contextlib.contextmanager
    def _turn(self, given: FitArguments) -> Iterator[Turn]:
        ledger, work = self.router.ledger, short_fits.work_of(given)
        if ledger is not None and (is_covered() or short_fits.is_left_out(ledger, work <= self._quick_work)):
            ledger = Ledger(dataclasses.replace(ledger.options, directory=None, saves_in_an_emergency=False))
        with (ledger or self._ledger).turn(given.runner.workers) as turn:
            try:
                yield turn
            except Exception:
                self.description = turn.description
                raise
            if not turn.series.resuming:
                self._quick_work = short_fits.short_work(work, costs.seconds_of_training())


class Router:
    """The trainers of one patch, and the choice between them and Keras."""

    def __init__(
        self, options: dict[str, Any], journal: Journal, note_a_step: Callable[[], None], *, by_command: bool = False
    ) -> None:
        self.options, self._journal, self._note_a_step = options, journal, note_a_step
        saving = checkpoint_options(**{name: options[name] for name in _OF_CHECKPOINTS if name in options})
        self.ledger = (
            Ledger(dataclasses.replace(saving, given_as="flags" if by_command else "arguments"), is_a_script=True)
            if saving.directory
            else None
        )
        self._models: weakref.WeakValueDictionary[int, keras.Model] = weakref.WeakValueDictionary()

    def route(self, model: keras.Model, name: str, *, is_forked: bool) -> Callable[..., Any] | None:
        if _is_in_keras.get():
            return None
        if is_forked:
            if name == "fit" and self.ledger:
                children.tell_of_an_unsaved_fit()
            return functools.partial(self._call_in_a_fork, model) if name == "fit" else None
        if (backend := editions.of(model).keras.backend.backend()) != "tensorflow":
            return functools.partial(self._fit_on, backend, model) if name == "fit" else None
        return (lambda *args, **kwargs: self._call(model, name, args, kwargs)) if tf.executing_eagerly() else None

    def close(self) -> None:
        for model in list(self._models.values()):
            vars(model).pop(_ATTRIBUTE, None)
        self._models.clear()
        if self.ledger:
            self.ledger.close()

    def _call(self, model: keras.Model, name: str, args: Any, kwargs: Any) -> Any:
        attempt, trainer = attempts.Attempt(model, name, args, kwargs), None
        if name == "train_on_batch":
            self._note_a_step()
        try:
            trainer = self._trainer(model)
            if trainer.lock.acquire(blocking=False):  # a trainer serves one thread at a time
                try:
                    with marks.collected(attempt.marks):
                        return trainer.call(name, attempt.args, attempt.kwargs)
                finally:
                    trainer.lock.release()
                    self._journal.called(model, trainer.report, trainer.plan if name == "fit" else None)
        except Exception as error:
            if not attempts.is_a_reason(error):
                raise
            cause, may_recur = attempts.cause_of(error), attempts.may_recur_in_a_trace(error)
        else:
            return self._in_keras(model, name, args, kwargs, Earlier())
        with once_keras_has_traced(functools.partial(self._tell, model, name, cause)) as tell_now:
            description = trainer.description if trainer else None
            earlier = Earlier(description, attempt.marks.hooks, (lambda: None) if may_recur else tell_now)
            return self._in_keras(model, name, *attempt.taken_back(), earlier)

    def _fit_on(self, backend: str, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        self._tell(model, "fit", f"Keras is running on {backend}, and safetrain's loop needs TensorFlow")
        return self._in_keras(model, "fit", args, kwargs, Earlier())

    def _call_in_a_fork(self, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        return self._in_keras(model, "fit", args, kwargs, Earlier(), is_saved=False)

    def _in_keras(
        self, model: keras.Model, name: str, args: Any, kwargs: Any, earlier: Earlier, *, is_saved: bool = True
    ) -> Any:
        token = _is_in_keras.set(True)
        try:
            if name != "fit":
                return keras_methods.own(name, editions.of(model))(model, *args, **kwargs)
            ledger = self.ledger if self.ledger and is_saved and not is_covered() else Ledger(checkpoint_options())
            with ledger.turn(workers_of(model)) as turn:
                guard = MemoryGuard(self.options.get("memory_limit", "auto"))
                return fit_in_keras(model, args, kwargs, turn, guard, earlier)
        finally:
            _is_in_keras.reset(token)

    def _tell(self, model: keras.Model, name: str, cause: str) -> None:
        kept = ", with the memory limit" + " and a checkpoint after each epoch" * bool(self.ledger)
        self._journal.fell_back(f"{type(model).__name__}.{name}", cause, kept * (name == "fit"))

    def _trainer(self, model: keras.Model) -> KeptTrainer:
        if (trainer := KeptTrainer.of(model)) is None or trainer.router is not self:
            trainer = vars(model)[_ATTRIBUTE] = KeptTrainer(model, self)
            self._models[id(model)] = model
        return trainer
