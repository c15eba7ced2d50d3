"""Tells whether the user's functions do anything in Python but build a graph, such as print, count, store or draw.

It judges all of each function that ran, and not only the branches taken. What it doesn't know counts as an effect.
"""

import inspect
import itertools
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, NoneType
from typing import Any

from safetrain import packages
from safetrain.introspection.authorship import is_users
from safetrain.introspection.bytecode import catches_errors, globals_in, instructions, names_in, with_inner_code
from safetrain.introspection.expressions import analyse
from safetrain.introspection.walk import GENERATORS

_WITHOUT_EFFECTS = frozenset(
    (
        *packages.KERAS,
        *("tensorflow", "tensorflow_probability", "keras_hub", "keras_cv", "sonnet", "einops", "numpy", "ml_dtypes"),
        *("builtins", "math", "operator", "_operator", "functools", "_functools", "itertools", "collections"),
        *("typing", "types", "dataclasses", "enum", "abc", "argparse", "contextlib", "numbers", "weakref", "wrapt"),
    )
)
_BUILTINS_WITH_EFFECTS = frozenset(
    "print open input setattr delattr exec eval next id breakpoint globals locals __import__".split()  # noqa: SIM905
)
# Those libraries' own ways to act at once, or to tell a trace from an eager call.
_NAMES_WITH_EFFECTS = frozenset(
    """
    init_scope gfile set_seed set_random_seed clear_session numpy save savez savetxt load loadtxt tofile save_weights
    load_weights get_weights set_weights get_static_value executing_eagerly inside_function is_symbolic_tensor compile
    """.split()  # noqa: SIM905
)
_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")


def first_effect(
    codes: Iterable[CodeType], reached: Iterable[tuple[str, Any]], changed: Iterable[str], own_packages: Collection[str]
) -> str | None:
    """Return the first effect, as words that follow "it", or None.

    Args:
        codes: The user's functions that ran.
        reached: The objects that they name, with their names.
        changed: The names of the containers from outside whose methods they call to change them.
    """
    found = (
        *(effect for code in dict.fromkeys(codes) for effect in _in_code(code)),
        *(f"changes `{name}`" for name in changed),
        *(f"uses `{name}`" for name, value in reached if _may_have_effects(value, own_packages)),
    )
    return next(iter(found), None)


def compares_identities(code: CodeType) -> bool:
    """Tell whether code calls `type`, or uses `is` with anything but None, True and False."""
    for each in with_inner_code(code):
        for before, op in itertools.pairwise(instructions(each)):
            if op.name == "IS_OP" and not (before.name == "LOAD_CONST" and type(before.argument) in (bool, NoneType)):
                return True
    return "type" in globals_in(code)


def asks_for_types(code: CodeType) -> bool:
    """Tell whether code may act on whether a value is a number or a tensor."""
    return not {"isinstance", "type", "is_tensor", "hasattr", "str", "repr"}.isdisjoint(names_in(code))


def _in_code(code: CodeType) -> Iterator[str]:
    for name in (
        *_BUILTINS_WITH_EFFECTS.intersection(globals_in(code)),
        *_NAMES_WITH_EFFECTS.intersection(names_in(code)),
    ):
        yield f"calls `{name}`"
    ops = [op for each in with_inner_code(code) for op in instructions(each)]
    if any(map(catches_errors, with_inner_code(code))):  # it would catch those by which a trace fails
        yield "catches errors"
    for op in ops:
        is_outer = op.name in _STORES or (op.name == "STORE_LOCAL" and op.argument in code.co_freevars)
        if is_outer and not (op.name == "STORE_ATTR" and code.co_name in ("__init__", "__post_init__")):
            yield f"assigns to `{op.argument}`"
    if any(op.name in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR") for op in ops):
        analysis = analyse(code, frozenset(each.co_name for each in with_inner_code(code)))
        for each in analysis.expressions:
            if each.use == "unread" and each.root and (each.scope == "global" or each.root not in analysis.assigned):
                yield f"assigns to an item of `{each.root}`"


def _may_have_effects(value: Any, own_packages: Collection[str]) -> bool:
    owner = getattr(value, "__self__", None) if inspect.isroutine(value) else None
    if isinstance(owner, GENERATORS) or issubclass(type(value), (*GENERATORS, Iterator)):
        return not type(value).__module__.startswith("tensorflow")  # a data set's iterator is read by an op
    if inspect.ismethod(value):
        return False  # its function and its object are judged too
    code = value if inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value) else type(value)
    if inspect.isbuiltin(value) and value.__module__:
        module = value.__module__
    elif is_users(code, own_packages):
        return False
    else:
        module = code.__name__ if inspect.ismodule(code) else code.__module__
    return str(module).partition(".")[0] not in _WITHOUT_EFFECTS or str(module).startswith("numpy.random")
