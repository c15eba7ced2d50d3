"""Makes the user's own `tf.function`s part of the trace that calls them.

Left as calls, they keep stale traces of their own and hide their ops from the XLA guards. Worse, XLA treats what the
gradient of such a call needs as constants, weights included, and so compiles and keeps a new program on every step.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import graphs, scopes


def traced_method(owner: Any, name: str) -> Any:
    """Return the `tf.function` that defines a method, or None if it is a plain one."""
    found = inspect.getattr_static(owner, name, None)
    return found if graphs.is_traced(found) else None


@contextlib.contextmanager
def inlined(functions: Iterable[Any], *, compiled_too: bool, always: Any = None) -> Iterator[None]:
    """For the length of a trace, have calls of these `tf.function`s run their bodies.

    One that asks for XLA becomes a fresh compiled function, unless `compiled_too`, when XLA gets the whole step.
    """
    by_id = {id(function): function for function in functions}
    keeps_xla = {
        key: graphs.asks_for_xla(function) and not compiled_too and function is not always
        for key, function in by_id.items()
    }
    with contextlib.ExitStack() as stack:
        for key, function in by_id.items():
            stack.enter_context(scopes.patched(key, functools.partial(_swap_class, function)))
        stack.enter_context(scopes.marked(inlined, keeps_xla))
        yield


def _swap_class(function: Any) -> Callable[[], None]:
    """Give a `tf.function` a stand-in class, which reaches every name and closure that holds it. Return the undo."""
    own_class, original, key = type(function), graphs.body_of(function), id(function)
    specs = function.input_signature or ()

    def keeps_xla() -> bool | None:
        """Tell whether the call stays compiled; None if the caller is no trace that inlines this function."""
        return (scopes.mark(inlined) or {}).get(key)

    unbound = functools.cache(functools.partial(_prepared, original, specs))

    @tf.autograph.experimental.do_not_convert
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (xla := keeps_xla()) is None:
            return own_class.__call__(self, *args, **kwargs)
        return unbound(xla)(*args, **kwargs)

    def bind(self: Any, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if (xla := keeps_xla()) is None:
            return own_class.__get__(self, instance, owner)
        return _prepared(types.MethodType(original, instance), specs, xla)

    def new(_: type, *args: Any, **kwargs: Any) -> Any:
        return own_class(*args, **kwargs)  # binding makes a copy, which must not keep the stand-in

    members = {"__call__": call, "__get__": bind, "__new__": new, "__module__": own_class.__module__}
    function.__class__ = type(own_class.__name__, (own_class,), members)
    return functools.partial(setattr, function, "__class__", own_class)


def _prepared(body: Callable[..., Any], specs: Sequence[Any], keeps_xla: bool) -> Callable[..., Any]:
    converted = tf.function(body, jit_compile=True) if keeps_xla else graphs.with_autograph(body)

    @tf.autograph.experimental.do_not_convert
    def call(*args: Any, **kwargs: Any) -> Any:
        return converted(*map(_as_traced, args, [*specs, *[None] * len(args)]), **kwargs)

    return call


def _as_traced(argument: Any, spec: Any) -> Any:
    """Convert an argument as `tf.function` would have."""
    if isinstance(spec, tf.TensorSpec):
        return tf.convert_to_tensor(argument, spec.dtype)
    return tf.convert_to_tensor(argument) if isinstance(argument, np.ndarray) else argument
