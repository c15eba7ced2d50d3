"""Keras's own `fit`, `evaluate`, `predict` and `*_on_batch`, and a way to take the calls that reach them.

A library that wraps one keeps the function itself, so replacing the class's attribute would miss it. The function's
code is replaced instead.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from safetrain import packages
from safetrain._private import scopes
from safetrain._private.access import needed
from safetrain._private.editions import DEFAULT, Edition
from safetrain.memory import collection

NAMES = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
CACHED_VALIDATION = "_use_cached_eval_dataset"
"""The keyword by which Keras's `fit` tells its `evaluate` to use the validation data that `fit` has opened."""

Route = Callable[[Any, str], Callable[..., Any] | None]


def is_stock(model: Any, name: str) -> bool:
    """Tell whether a model's method is Keras's alone. `functools.wraps` hides a wrapper's module, not its globals."""
    method = getattr(model, name)
    method = getattr(method, "__func__", method)
    while packages.is_keras(getattr(method, "__globals__", {}).get("__name__")):
        if (method := getattr(method, "__wrapped__", None)) is None:
            return True
    return False


@contextlib.contextmanager
def diverted(route: Route, edition: Edition) -> Iterator[None]:
    """Send each call to `route(model, name)`, in every thread; or, where that returns None, on to Keras's code."""
    with scopes.patched((diverted, edition), functools.partial(_install, route, edition)):
        yield


@functools.cache
@needed
def own(name: str, edition: Edition) -> Callable[..., Any]:
    """Return a copy of Keras's function, which no diversion touches. It is first asked for before any is made."""
    function = _innermost(name, edition)
    return types.FunctionType(function.__code__, function.__globals__, name, function.__defaults__)


@needed
def skip_epochs(count: int, *, reading: bool) -> None:
    """From a hook of Keras 3's own `fit`, take its iterator through some epochs; with `reading`, batch by batch."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    epochs = next(each for each in frames if each.f_code is own("fit", DEFAULT).__code__).f_locals["epoch_iterator"]
    for _ in range(count):
        with epochs.catch_stop_iteration():
            for *_, batches in epochs._enumerate_iterator():
                for _ in range(epochs.steps_per_execution * reading):
                    next(batches)


@needed
def _install(route: Route, edition: Edition) -> Callable[[], None]:
    with contextlib.ExitStack() as undo:
        for name in NAMES:
            function = _innermost(name, edition)
            of_keras = own(name, edition)
            vars(function)["__signature__"] = inspect.signature(function)
            undo.callback(vars(function).pop, "__signature__")
            # In this order, another thread never calls the new code without its default.
            undo.callback(setattr, function, "__kwdefaults__", None)
            function.__kwdefaults__ = {"safetrain": functools.partial(_dispatch, route, name, of_keras)}
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = _forward.__code__
        return undo.pop_all().close


def _forward(self: Any, /, *args: Any, safetrain: Any, **kwargs: Any) -> Any:
    return safetrain(self, args, kwargs)


def _dispatch(route: Route, name: str, of_keras: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    return (route(model, name) or functools.partial(of_keras, model))(*args, **kwargs)


@functools.cache
def _innermost(name: str, edition: Edition) -> types.FunctionType:
    """Find the function that Keras's source defines, even where a patch has taken its place in the class."""
    namespace = vars(importlib.import_module(edition.loop_module))

    def is_it(found: Any) -> bool:
        return isinstance(found, types.FunctionType) and found.__globals__ is namespace and found.__name__ == name

    defining = next(kind for kind in edition.keras.Model.__mro__ if kind.__module__ == edition.loop_module)
    unwrapped = inspect.unwrap(getattr(defining, name))
    return unwrapped if is_it(unwrapped) else next(filter(is_it, collection.referrers(namespace, of_modules=True)))
