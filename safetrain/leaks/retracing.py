"""Why a `tf.function` was traced again, and what would stop that."""

import numbers
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from safetrain._private import counters


def explain(traces: Sequence[Any]) -> tuple[str | None, str, str]:
    """Return the argument that differs between a function's last two traces, a sentence on it, and the fix."""
    name = traces[-1].graph.name
    before, after = (dict(_leaves("", counters.arguments(trace))) for trace in traces[-2:])
    for argument in sorted(before.keys() & after.keys()):
        old, new = before[argument], after[argument]
        if _is_spec(old) and _is_spec(new) and old.shape != new.shape:
            why = f"`{argument}` has a new shape each time: {old.shape}, then {new.shape}"
            return argument, f"`{name}` is traced again because {why}", _shape_fix(name, argument, old, new)
        if isinstance(old, numbers.Number | str) and isinstance(new, numbers.Number | str) and old != new:
            values = f"{reprlib.repr(old)}, then {reprlib.repr(new)}"
            why = f"`{argument}` is a new Python {type(new).__name__} each time: {values}"
            fix = f"Pass a tensor in its place: `tf.constant({argument})`"
            return argument, f"`{name}` is traced again because {why}", fix
    return _explain_by_type(name, *traces[-2:])


def _explain_by_type(name: str, earlier: Any, later: Any) -> tuple[str | None, str, str]:
    for argument, parameter in later.function_type.parameters.items():
        if parameter != earlier.function_type.parameters.get(argument):
            why = f"`{argument}` is a new Python object, or a list of a new length, each time"
            fix = f"Pass `{argument}` as a tensor, or a fixed structure of tensors: `tf.convert_to_tensor({argument})`"
            return argument, f"`{name}` is traced again because {why}", fix
    fix = "Call it in one graph, strategy and device scope, and pass whatever varies as a tensor: `tf.constant(value)`"
    return None, f"`{name}` is traced again and again", fix


def _shape_fix(name: str, argument: str, old: Any, new: Any) -> str:
    shape = old.shape.most_specific_compatible_shape(new.shape)
    spec = f"tf.TensorSpec({shape.as_list() if shape.rank is not None else None}, tf.{new.dtype.name})"
    return (
        f"Decorate `{name}` with `@tf.function(reduce_retracing=True)`, "
        f"or give it an input_signature in which `{argument}` is `{spec}`"
    )


def _is_spec(value: Any) -> bool:
    return type(value).__name__.endswith("Spec") and hasattr(value, "shape")


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(f"{path}[{key!r}]" if path else key, item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item)
    else:
        yield path, value
