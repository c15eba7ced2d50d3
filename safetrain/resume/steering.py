"""Whether a callback steers the training or only looks on, read from what its code stores to and calls.

All that a steering callback reaches is part of the run. Of an onlooker only its own attributes are: its closures and
globals belong to the program around the fit.
"""

import inspect
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any

from safetrain import packages
from safetrain._private.editions import kinds
from safetrain.introspection.bytecode import instructions, names_in, with_inner_code
from safetrain.introspection.reach import Reach

_SETS_THE_RATE = {"learning_rate", "lr"}
_STORES = {*_SETS_THE_RATE, "trainable", "stop_training"}
_CALLS = set(
    "apply_gradients assign assign_add assign_sub compile load_weights make_train_function set_value set_weights "  # noqa: SIM905
    "train_on_batch".split()
)


def steers(callback: Any, reach: Reach, read_by_the_run: Collection[Any]) -> bool:
    """Tell whether a callback sets anything that training depends on, such as a name in `read_by_the_run`."""
    return isinstance(callback, kinds.callback("LearningRateScheduler")) or any(
        not _CALLS.isdisjoint(names_in(code))
        or any(name in _STORES or name in read_by_the_run for name in _stored(code))
        for code in _codes(callback, reach)
    )


def sets_the_rate(callback: Any, reach: Reach) -> bool:
    """Tell whether a callback is a schedule by another name."""
    return isinstance(callback, kinds.callback("LearningRateScheduler")) or any(
        not _SETS_THE_RATE.isdisjoint(_stored(code))
        or ("assign" in names_in(code) and not _SETS_THE_RATE.isdisjoint(names_in(code)))
        for code in _codes(callback, reach)
    )


def _codes(callback: Any, reach: Reach) -> set[CodeType]:
    """Return the code of its hooks, and of the user's functions that they name. Constructors have run already."""
    classes = [kind for kind in type(callback).__mro__ if not packages.is_keras(kind.__module__)]
    methods = [each for kind in classes for each in vars(kind).values()]
    reached = [slot.value for slot in reach.slots.values() if slot.is_entered]
    return {each.__code__ for each in [*methods, *reached] if inspect.isfunction(each) and each.__name__ != "__init__"}


def _stored(code: CodeType) -> Iterator[Any]:
    """Yield the attributes, outer variables and constant keys that some code assigns to."""
    key = None
    for each in with_inner_code(code):
        for op in instructions(each):
            is_outer = op.name == "STORE_LOCAL" and op.argument in (*each.co_freevars, *each.co_cellvars)
            if is_outer or op.name in ("STORE_ATTR", "STORE_GLOBAL"):
                yield op.argument
            elif op.name == "STORE_SUBSCR" and key is not None:
                yield key
            elif op.name == "LOAD_CONST" and isinstance(op.argument, str):
                key = op.argument
