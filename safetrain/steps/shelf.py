"""What is kept with a model from one trainer to the next, so that a trainer for each call doesn't trace for each."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from safetrain._private.editions import kinds
from safetrain.memory import MemoryGuard, Size
from safetrain.steps.runners import Runners
from safetrain.tracing.options import Options

_ATTRIBUTE = "_safetrain_shelf"
_have_had_a_trainer: "weakref.WeakValueDictionary[int, keras.Layer]" = weakref.WeakValueDictionary()


class Shelf:
    """A model's own store for things that refer to the model, and so must die with it. A copy of one is empty.

    Keras's saving and pickling look only into layers and containers, so they pass it by.
    """

    def __init__(self) -> None:
        self.idle: tuple[object, Runners, MemoryGuard] | None = None
        """The options of the model's last trainer, and what it left."""
        self.trainer: Any = None
        """The trainer that `patch` keeps."""

    @classmethod
    def of(cls, model: keras.Layer) -> "Shelf":
        return vars(model).get(_ATTRIBUTE) or vars(model).setdefault(_ATTRIBUTE, cls())

    @staticmethod
    def remove_from(model: keras.Layer) -> None:
        vars(model).pop(_ATTRIBUTE, None)

    def __reduce__(self) -> tuple[type["Shelf"], tuple[()]]:
        return Shelf, ()


class Lease:
    """One trainer's runners. From a model's second trainer on, they go to the model's shelf when the trainer dies.

    So an ordinary program, with one trainer, pays nothing for this, and two live trainers never share a trace.
    """

    runners: Runners
    guard: MemoryGuard
    _shelved_as: object = None

    def __init__(
        self,
        model: Any,
        train_step: Callable[..., Any] | None,
        eval_step: Callable[..., Any] | None,
        track: Any,
        options: Options,
        memory_limit: Size | None,
    ) -> None:
        is_plain = isinstance(model, kinds.Layer) and train_step is None and eval_step is None and _is_empty(track)
        if is_plain and not options.resumable and not tf.distribute.has_strategy():
            if _have_had_a_trainer.get(id(model)) is model:
                options = dataclasses.replace(options, handed_on=True)
            _have_had_a_trainer[id(model)] = model
        idle = vars(Shelf.of(model)).pop("idle", None) if options.handed_on else None  # in one step, for threads
        if idle and idle[0] == (options, memory_limit):
            _, self.runners, self.guard = idle
            self.runners.begin_anew()
        else:
            self.guard = MemoryGuard(memory_limit)
            self.runners = Runners(model, train_step, eval_step, track, options, self.guard)
        self._shelved_as = (options, memory_limit) if options.handed_on else None

    def __del__(self) -> None:
        if self._shelved_as is not None:
            Shelf.of(self.runners.model).idle = self._shelved_as, self.runners, self.guard


def _is_empty(track: Any) -> bool:
    return isinstance(track, (tuple, list, dict)) and not track
