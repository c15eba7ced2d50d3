"""Python numbers among a step's arguments: static until they vary, and tensors from then on."""

import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from safetrain._private import editions, graphs

_MOST_ATTEMPTS = 25


class Numbers:
    """The record of which numbers among one step's arguments have varied."""

    def __init__(self) -> None:
        self._first: dict[Any, Any] = {}
        self.dtypes: dict[Any, tf.DType | None] = {}
        """How each number that has varied is passed; None if the body needs it static."""

    def newly_varying(self, numbers: dict[Any, Any]) -> list[Any]:
        """Return the places whose number can no longer be passed as it has been."""
        return [
            place
            for place, value in numbers.items()
            if (
                not _fits(value, self.dtypes[place])
                if place in self.dtypes
                else self._first.setdefault(place, value) != value
            )
        ]

    def attempts(self, numbers: dict[Any, Any], places: list[Any]) -> Iterator[dict[Any, tf.DType | None]]:
        """Yield ways to pass these places, those with the most tensors first, and last of all none."""
        floats = list(dict.fromkeys([tf.as_dtype(editions.floatx()), tf.float64]))
        ladders = [
            [dtype for dtype in (tf.int64, tf.int32, *floats, None) if _fits(numbers[place], dtype)] for place in places
        ]
        ways = sorted(itertools.islice(itertools.product(*ladders), 256), key=lambda way: sum(d is None for d in way))
        for way in dict.fromkeys([*ways[:_MOST_ATTEMPTS], (None,) * len(places)]):
            yield dict(zip(places, way, strict=True))


def repeats_a_list(graph: tf.Graph) -> bool:
    """Tell whether a graph comes from `[x] * n` with a tensor n, which multiplies x and doesn't repeat it."""
    return any(
        op.type == "Mul"
        and operand.op.name in (f"{op.name}/x", f"{op.name}/y")
        and operand.shape.rank
        and other.shape.rank == 0
        for op in graphs.all_ops(graph)
        if len(op.inputs) == 2
        for operand, other in (op.inputs, op.inputs[::-1])
    )


def _fits(value: Any, dtype: tf.DType | None) -> bool:
    return dtype is None or dtype.is_floating or (isinstance(value, int) and dtype.min <= value <= dtype.max)
