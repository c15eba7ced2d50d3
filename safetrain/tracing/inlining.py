"""Makes the user's own `tf.function`s part of the trace that calls them.

Left as calls, they keep stale traces of their own and hide their ops from the XLA guards. Worse, XLA treats what the
gradient of such a call needs as constants, weights included, and so compiles and keeps a new program on every step.
"""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import graphs


def traced_method(owner: Any, name: str) -> Any:
    """Return the `tf.function` that defines a method, or None if it is a plain one."""
    found = inspect.getattr_static(owner, name, None)
    return found if graphs.is_traced(found) else None


@contextlib.contextmanager
def inlined(functions: Iterable[Any], *, compiled_too: bool, always: Any = None) -> Iterator[None]:
    """For the length of a trace, have calls of these `tf.function`s run their bodies.

    One that asks for XLA becomes a fresh compiled function, unless `compiled_too`, when XLA gets the whole step.
    """
    with contextlib.ExitStack() as stack:
        for function in {id(function): function for function in functions}.values():
            keeps_xla = graphs.asks_for_xla(function) and not compiled_too and function is not always
            stack.callback(setattr, function, "__class__", type(function))
            function.__class__ = _stand_in(function, keeps_xla)
        yield


def _stand_in(function: Any, keeps_xla: bool) -> type:
    """Return a class to swap in. That reaches every name and closure that holds the function."""
    original, specs = graphs.body_of(function), function.input_signature or ()

    def prepared(body: Callable[..., Any]) -> Callable[..., Any]:
        converted = tf.function(body, jit_compile=True) if keeps_xla else graphs.with_autograph(body)

        @tf.autograph.experimental.do_not_convert
        def call(*args: Any, **kwargs: Any) -> Any:
            return converted(*map(_as_traced, args, [*specs, *[None] * len(args)]), **kwargs)

        return call

    def bind(self: Any, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else prepared(types.MethodType(original, instance))

    unbound = prepared(original)

    @tf.autograph.experimental.do_not_convert
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return unbound(*args, **kwargs)

    members = {"__call__": call, "__get__": bind, "__module__": type(function).__module__}
    return type(type(function).__name__, (type(function),), members)


def _as_traced(argument: Any, spec: Any) -> Any:
    """Convert an argument as `tf.function` would have."""
    if isinstance(spec, tf.TensorSpec):
        return tf.convert_to_tensor(argument, spec.dtype)
    return tf.convert_to_tensor(argument) if isinstance(argument, np.ndarray) else argument
