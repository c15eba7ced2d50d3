"""Variables that leave no kernel behind.

TensorFlow keeps a kernel, some 25 KiB, for each name under which a variable was ever made. Keras numbers its
optimizers, so each `compile` would leave one for every slot. That name is only for TensorFlow's own error messages.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from safetrain._private import scopes
from safetrain._private.access import Module, optional

gen_resource_variable_ops = Module("tensorflow.python.ops.gen_resource_variable_ops")


@contextlib.contextmanager
def sharing_kernels() -> Iterator[None]:
    """Have the variables that the block makes share kernels with those whose names differ only in their numbers."""
    with scopes.patched(sharing_kernels, _install), scopes.marked(sharing_kernels, True):
        yield


@optional(lambda: None)
def _install() -> Callable[[], None]:
    make, names = gen_resource_variable_ops.var_handle_op, vars(gen_resource_variable_ops.imported)

    def unnumbered(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("debug_name") and scopes.mark(sharing_kernels):
            kwargs["debug_name"] = re.sub(r"_?\d+", "", kwargs["debug_name"])
        return make(*args, **kwargs)

    names["var_handle_op"] = unnumbered
    return lambda: names.update(var_handle_op=make)
