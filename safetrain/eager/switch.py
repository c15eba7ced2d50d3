"""Stands in front of a model's `__call__` and an optimizer's update, and sends the eager ones to their traces."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from safetrain import activity
from safetrain._private import editions, graphs, tapes
from safetrain._private.editions import Edition
from safetrain._private.intercepts import intercepted, wrapped
from safetrain.eager import callees
from safetrain.eager.callees import Callee
from safetrain.eager.forms import Parts, Unsupported
from safetrain.eager.traced_calls import Call, GradientsSeen


@contextlib.contextmanager
def _gradients_observed() -> Iterator[None]:
    """Note the uses of a tape that a trace serves less well than eager mode."""

    def play_back(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        GradientsSeen.of_a_gradient |= graphs.is_taping() and tf.executing_eagerly()
        return original(*args, **kwargs)

    def take_a_jacobian(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        GradientsSeen.a_jacobian |= tf.executing_eagerly()
        return original(*args, **kwargs)

    GradientsSeen.of_a_gradient = GradientsSeen.a_jacobian = False
    with (
        intercepted("a tape is played back", play_back),
        intercepted("a Jacobian is taken", take_a_jacobian),
        intercepted("a batch's Jacobian is taken", take_a_jacobian),
    ):
        yield


@contextlib.contextmanager
def calls_traced(package: str) -> Iterator[None]:
    """Trace the eager calls of one edition of Keras, for the length of the block."""
    edition = editions.named(package)
    with _gradients_observed(), contextlib.ExitStack() as stack:
        stack.callback(callees.accounts.clear)
        stack.enter_context(wrapped(edition.keras.Model, "__call__", functools.partial(_call_model, edition)))
        for optimizer in edition.classes("optimizers.Optimizer"):
            stack.enter_context(wrapped(optimizer, edition.update_method, functools.partial(_update, edition)))
        yield


def _call_model(edition: Edition, method: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (args and tf.executing_eagerly() and getattr(model, "built", False)):
        return method(model, *args, **kwargs)
    if edition.was_compiled_to_run_eagerly(model):
        for owner in filter(None, (model, getattr(model, "optimizer", None))):
            Callee.of(owner).row.reason = "was compiled with `run_eagerly=True`"
            Callee.of(owner).is_refused |= owner is not model
        return method(model, *args, **kwargs)
    return _call(edition, method, model, args, kwargs, takes_arrays=True)


def _update(edition: Edition, method: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (args and tf.executing_eagerly()):
        return method(optimizer, *args, **kwargs)
    listed = tuple(list(each) if isinstance(each, (Iterator, list, tuple)) else each for each in args)
    return _call(edition, method, optimizer, listed, kwargs, takes_arrays=False)


def _call(
    edition: Edition, method: Callable[..., Any], owner: Any, args: Any, kwargs: Any, *, takes_arrays: bool
) -> Any:
    # Inside a trainer's call, eager mode is what the program has asked for.
    if (surroundings := edition.surroundings()) is None or activity.current() is not None:
        return method(owner, *args, **kwargs)
    parts, form, reason = Parts(), None, _why_eager_now()
    try:
        first = parts.form_of(args[0], takes_arrays=takes_arrays)
        form = tuple, (tuple, first, *map(parts.form_of, args[1:])), parts.form_of(kwargs)
    except Unsupported as what:
        reason = f"is given {what}"
    if reason == "is given a KerasTensor":  # which builds a model, and runs nothing
        return method(owner, *args, **kwargs)
    callee = Callee.of(owner)
    callee.row.calls += 1
    if reason:
        callee.row.reason = reason
    if reason or form is None or callee.is_refused:
        return method(owner, *args, **kwargs)
    key = form, surroundings, graphs.requested_device(), id(graphs.default_summary_writer())
    return callee.run(Call(owner, method, args, kwargs, form, parts), key)


def _why_eager_now() -> str | None:
    if tf.config.functions_run_eagerly():
        return "is called under `run_functions_eagerly`"
    monitoring = getattr(sys, "monitoring", None)  # from Python 3.12 on
    if sys.gettrace() or tapes.has_op_callbacks() or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID)):
        return "is called under a debugger"
    return "is called under a strategy" if tf.distribute.has_strategy() else None
