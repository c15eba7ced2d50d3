"""Under a patch with a checkpoint directory, says early that a loop of the script's own isn't being saved."""

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from safetrain import activity, costs
from safetrain._private import graphs
from safetrain._private.intercepts import intercepted, wrapped
from safetrain.leaks.sites import SourceLine, current_line
from safetrain.messages import tell

# A few steps may only warm up, or build an optimizer ahead of a fit.
_MANY_STEPS, _A_FEW_STEPS, _SECONDS_OF_A_FEW = 50, 3, 20.0


class UnsavedLoop:
    """The count of the training steps that the script takes by itself."""

    is_looked_after = False
    """Whether the script has made a `Checkpoint`, or has been told."""

    def __init__(self) -> None:
        self._line: SourceLine | None = None
        self._steps, self._first_at = 0, 0.0
        self._functions: tuple[str, ...] = ()  # how the names of those that train begin
        self._graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        UnsavedLoop.is_looked_after = False
        with (
            intercepted("a tape is played back", self._play_back),
            intercepted("the runtime calls a function", self._run_a_function),
            intercepted("a session runs", self._run_a_graph),
            wrapped(tf.compat.v1.train.Optimizer, "apply_gradients", self._apply_in_a_graph),
        ):
            yield

    def note_a_step(self) -> None:
        if self.is_looked_after or activity.current():
            return
        self._steps, self._first_at = self._steps + 1, self._first_at or time.monotonic()
        is_slow = self._steps >= _A_FEW_STEPS and time.monotonic() - self._first_at > _SECONDS_OF_A_FEW
        if self._steps >= _MANY_STEPS or is_slow:
            UnsavedLoop.is_looked_after = True
            line = self._line or current_line()
            tell(
                f"nothing of the training loop{f' at {line}' if line else ''} is being saved, as it calls no `fit`. "
                "To save and resume it, write its outer loop as "
                "`for epoch in safetrain.Checkpoint(track=[model, optimizer]).range(epochs):`."
            )

    def _play_back(self, play: Callable[..., Any], tape: Any, target: Any, sources: Any, **kwargs: Any) -> Any:
        if not self.is_looked_after and any(getattr(each, "dtype", None) == tf.resource for each in sources):
            self._note_training()
        return play(tape, target, sources, **kwargs)

    def _apply_in_a_graph(self, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            self._note_training()
        return apply(*args, **kwargs)

    def _note_training(self) -> None:
        if activity.current() or costs.Meter.current() or self.is_looked_after:
            return
        self._line = self._line or current_line()
        if tf.executing_eagerly():
            self.note_a_step()
        elif traces := graphs.open_graphs():
            self._functions = tuple({*self._functions, f"__inference_{traces[-1].name}_"})
        else:
            self._graphs.add(tf.compat.v1.get_default_graph())

    def _run_a_function(self, run: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._functions and not self.is_looked_after and os.fsdecode(function.name).startswith(self._functions):
            self.note_a_step()
        return run(function, *args, **kwargs)

    def _run_a_graph(self, run: Callable[..., Any], session: Any, /, *args: Any, **kwargs: Any) -> Any:
        if session.graph in self._graphs:
            self.note_a_step()
        return run(session, *args, **kwargs)
