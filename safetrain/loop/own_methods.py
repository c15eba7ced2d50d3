"""Runs a model's own `fit` or its kin, and redirects to our loop the call that then reaches Keras's method.

A keras-hub Task preprocesses in such a method, and MLflow's autolog wraps one.
"""

import collections
import contextlib
import contextvars
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from safetrain import packages
from safetrain._private import editions, keras_methods

Methods = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Redirect:
    """The methods that take the place of Keras's on one model, for the length of one call."""

    model: Any
    called: str
    methods: Methods
    reached: set[str] = field(default_factory=set)


_redirect: contextvars.ContextVar[Redirect | None] = contextvars.ContextVar("landing", default=None)
_defaults: dict[editions.Edition, list[keras_methods.Route]] = collections.defaultdict(list)


def is_due(model: Any, name: str) -> bool:
    """Tell whether a trainer must call the model's method: it is the user's, and isn't what called the trainer."""
    return model is not None and not keras_methods.is_stock(model, name) and not _is_running(model, name)


def awaited(model: Any, name: str) -> Callable[..., Any] | None:
    """Return what takes this method's place, if a trainer has called it. It may reach a trainer, and not Keras."""
    redirect = _redirect.get()
    is_awaited = redirect and redirect.model is model and redirect.called == name
    return _route(model, name) if is_awaited else None


def call(model: Any, name: str, methods: Methods, /, *args: Any, **kwargs: Any) -> tuple[Any, set[str]]:
    """Call the model's own method, with `methods` in place of Keras's. Return its result, and those that it reached."""
    redirect = Redirect(model, name, methods)
    with keras_methods.diverted(_route, editions.of(model)), _redirecting(redirect):
        return getattr(model, name)(*args, **kwargs), redirect.reached


def names(method: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(method).parameters


def takes_any_keyword(method: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(method).parameters.values())


@contextlib.contextmanager
def by_default(route: keras_methods.Route, package: str) -> Iterator[None]:
    """For the length of the block, ask `route` about every call that no trainer is waiting for."""
    edition = editions.named(package)
    with keras_methods.diverted(_route, edition):
        _defaults[edition].append(route)
        try:
            yield
        finally:
            _defaults[edition].remove(route)


def accepts(method: Callable[..., Any], keyword: str) -> bool:
    return names(method, keyword) or takes_any_keyword(method)


def _route(model: Any, name: str) -> Callable[..., Any] | None:
    redirect = _redirect.get()
    if redirect is None or redirect.model is not model or name not in redirect.methods:
        return next((route(model, name) for route in _defaults[editions.of(model)][-1:]), None)

    def redirected(*args: Any, **kwargs: Any) -> Any:
        redirect.reached.add(name)
        with _redirecting(None):  # a callback that calls the model gets what it would in any other fit
            return redirect.methods[name](*args, **kwargs)

    return redirected


@contextlib.contextmanager
def _redirecting(redirect: Redirect | None) -> Iterator[None]:
    token = _redirect.set(redirect)
    try:
        yield
    finally:
        _redirect.reset(token)


def _is_running(model: Any, name: str) -> bool:
    """Tell whether the model's own method is on the stack. It has then done its part, and mustn't be called again."""
    on_instance = list(_functions(vars(model).get(name)))
    on_classes = [function for kind in type(model).__mro__ for function in _functions(vars(kind).get(name))]
    return any(
        any(_runs(frame, function) for function in on_instance)
        or (any(_runs(frame, function) for function in on_classes) and _is_about(frame.f_locals, model))
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__", "").partition(".")[0] not in (*packages.KERAS, "safetrain")
    )


def _functions(method: Any) -> Iterator[Any]:
    while method is not None:
        if hasattr(method, "__code__"):
            yield method
        method = getattr(method, "__wrapped__", None) or getattr(method, "func", None)


def _runs(frame: FrameType, function: Any) -> bool:
    """Tell whether a frame runs this function. A decorator's wrappers share their code, so closures count too."""
    return frame.f_code is function.__code__ and all(
        frame.f_locals.get(name) is value for name, value in inspect.getclosurevars(function).nonlocals.items()
    )


def _is_about(variables: Mapping[str, Any], model: Any) -> bool:
    """Tell whether a frame's variables hold the model, as `self` or as the first of a wrapper's `*args`."""
    return any((value[0] if type(value) is tuple and value else value) is model for value in variables.values())
