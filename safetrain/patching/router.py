"""The way of a patched call: to its model's kept trainer, or back to Keras."""

import contextlib
import contextvars
import copy
import dataclasses
import inspect
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from safetrain import costs
from safetrain._private import editions, keras_methods
from safetrain.errors import CheckpointError, MemoryLimitError
from safetrain.loop.fit_arguments import FitArguments
from safetrain.patching import short_fits
from safetrain.patching.journal import Journal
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
        return self._ours(name)(*args, **kwargs)

    @contextlib.contextmanager
    def _turn(self, given: FitArguments) -> Iterator[Turn]:
        ledger, work = self.router.ledger, short_fits.work_of(given)
        if ledger is not None and (is_covered() or short_fits.is_left_out(ledger, work <= self._quick_work)):
            ledger = Ledger(dataclasses.replace(ledger.options, directory=None, saves_in_an_emergency=False))
        with (ledger or self._ledger).turn(given.runner.workers) as turn:
            yield turn
            if not turn.series.resuming:
                self._quick_work = short_fits.short_work(work, costs.seconds_of_training())


class Router:
    """The trainers of one patch, and the choice between them and Keras."""

    def __init__(self, options: dict[str, Any], journal: Journal, *, by_command: bool = False) -> None:
        self.options, self._journal = options, journal
        saving = checkpoint_options(**{name: options[name] for name in _OF_CHECKPOINTS if name in options})
        self.ledger = (
            Ledger(dataclasses.replace(saving, given_as="flags" if by_command else "arguments"), is_a_script=True)
            if saving.directory
            else None
        )
        self._models: weakref.WeakValueDictionary[int, keras.Model] = weakref.WeakValueDictionary()
        self._pid = os.getpid()

    def route(self, model: keras.Model, name: str) -> Callable[..., Any] | None:
        if _is_in_keras.get() or not tf.executing_eagerly() or os.getpid() != self._pid:
            return None
        return lambda *args, **kwargs: self._call(model, name, args, kwargs)

    def close(self) -> None:
        for model in list(self._models.values()):
            vars(model).pop(_ATTRIBUTE, None)
        self._models.clear()
        if self.ledger:
            self.ledger.close()

    def _call(self, model: keras.Model, name: str, args: Any, kwargs: Any) -> Any:
        args, kwargs = [_rewindable(each) for each in args], {key: _rewindable(each) for key, each in kwargs.items()}
        trainer, reason = None, None
        try:
            trainer = self._trainer(model)
            if trainer.lock.acquire(blocking=False):  # a trainer serves one thread at a time
                try:
                    return trainer.call(name, args, kwargs)
                finally:
                    trainer.lock.release()
                    self._journal.called(model, trainer.report, trainer.plan if name == "fit" else None)
        except (MemoryLimitError, CheckpointError):
            raise
        except Exception as error:
            if not costs.is_harmless(error):
                raise
            reason = f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error).strip() else ''}"
        token = _is_in_keras.set(True)
        try:
            again = {key: _rewound(each) for key, each in kwargs.items()}
            result = keras_methods.own(name, editions.of(model))(model, *map(_rewound, args), **again)
        finally:
            _is_in_keras.reset(token)
        if reason:  # if Keras has raised too, the fault was the program's, and its error says so
            self._journal.fell_back(f"{type(model).__name__}.{name}", reason)
        return result

    def _trainer(self, model: keras.Model) -> KeptTrainer:
        if (trainer := KeptTrainer.of(model)) is None or trainer.router is not self:
            trainer = vars(model)[_ATTRIBUTE] = KeptTrainer(model, self)
            self._models[id(model)] = model
        return trainer


class _Rewindable(Iterator[Any]):
    """A generator that remembers the batches before the first step, which Keras must get if the call falls back."""

    def __init__(self, generator: Iterator[Any]) -> None:
        self.generator, self.first = generator, list[Any]()
        self._meter: costs.Meter | None = None

    def __next__(self) -> Any:
        self._meter = self._meter or costs.Meter.current()  # later batches are read in another thread
        if self._meter and self._meter.steps:
            self.first.clear()
            return next(self.generator)
        batch = next(self.generator)
        self.first.append(copy.deepcopy(batch))  # a generator may refill one buffer
        return batch


def _rewindable(value: Any) -> Any:
    return _Rewindable(value) if inspect.isgenerator(value) else value


def _rewound(value: Any) -> Any:
    return (
        (batch for batch in itertools.chain(value.first, value.generator)) if isinstance(value, _Rewindable) else value
    )
