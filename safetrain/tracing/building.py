"""Builds optimizers, compiled losses and compiled metrics outside the trace that first uses them.

`tf.function` throws away a trace that has made variables. That takes time, and loses what a `build` assigns, as when
an optimizer starts a slot from a copy of the weights.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from safetrain._private import editions, graphs, handles
from safetrain.variables import raw


@contextlib.contextmanager
def built_eagerly(owners: Iterable[Any]) -> Iterator[None]:
    """For the length of a trace, shadow the `build` of these optimizers, and of these models' compiled parts."""
    with contextlib.ExitStack() as stack:
        for owner in owners:
            editions.of(owner).before_trace(owner)
            for part in editions.of(owner).parts_to_build(owner):
                if not getattr(part, "built", True) and "build" not in vars(part):
                    vars(part)["build"] = functools.partial(_build, part.build)
                    stack.callback(vars(part).pop, "build")
        yield


@tf.autograph.experimental.do_not_convert
def _build(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with graphs.eagerly(), handles.sharing_kernels():
        given = map(raw, keras.tree.flatten([args, kwargs]))
        # Weights that this very trace has made get their values only when it ends.
        if all(each.is_initialized() for each in given if isinstance(each, tf.Variable)):
            return build(*args, **kwargs)
    return build(*args, **kwargs)
