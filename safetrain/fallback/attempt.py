"""A patched call's attempt in our loop: whether its error is a reason to go to Keras, and how it leaves no mark."""

import copy
import inspect
import itertools
import traceback
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from safetrain import costs
from safetrain._private import models
from safetrain.data import py_datasets, streams
from safetrain.errors import CheckpointError, MemoryLimitError, SafeTrainError
from safetrain.introspection.generators import global_generators, remember_generators
from safetrain.marks import Marks

_LONGEST_CAUSE = 2000
_READERS = (__name__, streams.__name__, py_datasets.__name__)


class Attempt:
    """The arguments of one call, and the state of all that a failure before its first step may have moved."""

    def __init__(self, model: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = list(map(_rewindable, args)), {key: _rewindable(each) for key, each in kwargs.items()}
        self.marks, self._model = Marks(), model
        if name == "fit":  # which alone draws a seed
            self._layers, self._restore = len(models.all_layers(model)), remember_generators(global_generators())
            self.marks.undos.append(self._restore_generators)

    def taken_back(self) -> tuple[list[Any], dict[str, Any]]:
        """Undo what the attempt has moved, and return the arguments for Keras."""
        self.marks.undo()
        return list(map(_rewound, self.args)), {key: _rewound(each) for key, each in self.kwargs.items()}

    def _restore_generators(self) -> None:
        if len(models.all_layers(self._model)) == self._layers:  # or new layers have drawn, as they would under Keras
            self._restore()


def is_a_reason(error: Exception) -> bool:
    """Tell whether Keras might serve a call that has ended in this error."""
    if isinstance(error, (MemoryLimitError, CheckpointError, MemoryError, OSError)) or not costs.is_harmless(error):
        return False
    # The user's own pipeline has failed, or a file that it needs.
    return not (costs.part_of(error) == "input" and (isinstance(error, tf.errors.OpError) or _is_from_a_reader(error)))


def may_recur_in_a_trace(error: Exception) -> bool:
    """Tell whether an error may be the step's own, which Keras would meet only as it traces."""
    return costs.part_of(error) == "tracing" and not isinstance(error, SafeTrainError)


def cause_of(error: Exception) -> str:
    """Return an error's whole message, without Keras's bold type."""
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").strip()
    return f"{type(error).__name__}: {text[:_LONGEST_CAUSE]}"


def _is_from_a_reader(error: Exception) -> bool:
    """Tell whether an error has come out of a generator or a PyDataset that we asked for a batch."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        caller.f_globals.get("__name__") in _READERS
        and not called.f_globals.get("__name__", "").startswith("safetrain.")
        and (called.f_code.co_name == "__getitem__" or called.f_code.co_flags & inspect.CO_GENERATOR)
        for caller, called in itertools.pairwise(frames)
    )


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
    if not isinstance(value, _Rewindable):
        return value
    return (batch for batch in itertools.chain(value.first, value.generator)) if value.first else value.generator
