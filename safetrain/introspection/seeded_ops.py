"""Tells whether the running program gives a random op a seed of its own, as `tf.random.normal(shape, seed=1)` does.

Run eagerly, such an op keeps its place in its stream in a cached kernel, and TensorFlow doesn't list those.
"""

import inspect
import sys
import traceback
from types import CodeType
from typing import Any

from safetrain.introspection import lookups
from safetrain.introspection.authorship import is_users
from safetrain.introspection.bytecode import Load, loads_in, with_inner_code

_HOMES = tuple(f"tensorflow.python.ops.{name}" for name in ("random_", "image_ops", "nn_ops", "candidate_sampling"))


def are_in_use() -> bool:
    """Search the user's code on this thread's stack, and the functions and classes of the user's that it names."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_users(frame)]
    pending = [(frame.f_code, frame.f_globals) for frame in frames]  # a look at their locals would keep those alive
    seen = {code for code, _ in pending}
    while pending:
        code, names = pending.pop()
        for inner in with_inner_code(code):
            values = [_value_of(load, names) for load in loads_in(inner)]
            if _passes_a_seed(inner) and any(map(_is_random_op, values)):
                return True
            for function in (each for value in values for each in _functions_of(value)):
                if function.__code__ not in seen:
                    seen.add(function.__code__)
                    pending.append((function.__code__, {**function.__globals__, **lookups.closure(function)}))
    return False


def _value_of(load: Load, names: dict[str, Any]) -> Any:
    value = names.get(load.root, sys.modules["tensorflow"] if load.root == "tf" else None)
    for link in load.links:
        value = getattr(value, link.key, None) if inspect.ismodule(value) and link.kind == "attribute" else value
    return value


def _passes_a_seed(code: CodeType) -> bool:
    return any(type(constant) is tuple and "seed" in constant for constant in code.co_consts)


def _is_random_op(value: Any) -> bool:
    is_there = inspect.isfunction(value) and str(value.__module__).startswith(_HOMES)
    return is_there and not value.__name__.startswith("stateless") and "seed" in inspect.signature(value).parameters


def _functions_of(value: Any) -> list[Any]:
    """Return a function of the user's, or the methods of a class or an object of the user's."""
    if inspect.isfunction(value):
        found = [inspect.unwrap(value)]
    else:
        found = [each for kind in lookups.users_classes(value, ()) for each in vars(kind).values()]
    return [each for each in found if inspect.isfunction(each) and is_users(each)]
