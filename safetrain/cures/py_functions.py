"""Keeps `tf.py_function` and `tf.numpy_function` flat.

TensorFlow gives each eager call a new token, and keeps a kernel, the function and the call's tensors under it for good.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from safetrain._private import caches, kernels
from safetrain._private.intercepts import intercepted
from safetrain.leaks import cure_log

_REUSED = cure_log.Cure("{count:,} eager `py_function` calls left no kernel and no tensor behind", least=200)

_numbers = itertools.count()
_free_tokens: list[str] = []


class _Lease(str):
    """A token that is in use for as long as this object lives. A tape that records the call keeps it."""

    function: Callable[..., Any]

    def __del__(self) -> None:
        kernels.drop_py_function_tape(self)
        _free_tokens.append(str(self))


@contextlib.contextmanager
def tokens_reused() -> Iterator[None]:
    """Have eager calls take turns at a few tokens, and graphs own their Python functions, while the block lasts."""
    with contextlib.ExitStack() as stack:
        for place in ("py_function", "numpy_function", "stateless numpy_function"):
            stack.enter_context(intercepted(place, _call))
        yield


def _call(original: Callable[..., Any], *, token: str, **others: Any) -> Any:
    if tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions():
        caches.keep_with_the_present_graphs(kernels.take_py_function(token))  # TensorFlow 2.18 would keep it for good
    elif tf.executing_eagerly() and not kernels.is_async():
        token = _leased(kernels.take_py_function(token))
        cure_log.note(_REUSED)
    return original(token=token, **others)


def _leased(function: Callable[..., Any]) -> _Lease:
    try:
        lease = _Lease(_free_tokens.pop())
    except IndexError:
        lease = _Lease(f"pyfunc_reused_{next(_numbers)}")
    lease.function = function
    kernels.register_py_function(str(lease), function)
    return lease
