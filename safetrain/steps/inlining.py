"""Makes the `tf.function` methods of a model part of the trace that calls them.

Left as calls, they keep stale traces of their own and hide their ops from the XLA guards. Worse, XLA treats what the
gradient of such a call needs as constants, weights included, and so compiles and keeps a new program on every step.
"""

import contextlib
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from safetrain._private import graphs, models


def traced_method(owner: Any, name: str) -> Any:
    """Return the `tf.function` that defines a method, or None if it is a plain one."""
    found = inspect.getattr_static(owner, name, None)
    return found if isinstance(found, tf.types.experimental.PolymorphicFunction) else None


@contextlib.contextmanager
def inlined(owners: Iterable[Any], *, compiled_too: bool, always: str = "") -> Iterator[None]:
    """For the length of a trace, shadow such methods of these layers and their sublayers with their bodies.

    One that asks for XLA is left alone unless `compiled_too`, when XLA gets the whole step anyway.
    """
    layers = {
        id(layer): layer for owner in owners if isinstance(owner, keras.Layer) for layer in models.all_layers(owner)
    }
    with contextlib.ExitStack() as stack:
        for layer in layers.values():
            own = vars(layer)
            classes = [
                kind for kind in type(layer).__mro__ if not kind.__module__.startswith(("keras.", "tensorflow."))
            ]
            for name in {
                name for space in (own, *map(vars, classes)) for name, value in space.items() if callable(value)
            }:
                function = traced_method(layer, name)
                if function is None or (graphs.asks_for_xla(function) and not compiled_too and name != always):
                    continue
                body = graphs.with_autograph(function.python_function)
                if name in own:
                    stack.callback(own.__setitem__, name, function)
                    own[name] = body
                else:
                    stack.callback(own.pop, name)
                    own[name] = types.MethodType(body, layer)
        yield
