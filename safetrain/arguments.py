"""Checks of plain arguments, made before any work starts."""

import numbers
import random
from typing import Any, Literal


class _DefaultTrue(int):
    """A default of True that can be told from a True that was passed."""

    def __repr__(self) -> str:
        return "True"


SHUFFLE_BY_DEFAULT: Any = _DefaultTrue(1)


def count(name: str, value: Any, *, least: int = 1) -> int:
    """Return a whole number. 100.0 counts as one, since step counts often come from `np.ceil`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a whole number, but is {value!r}.")
    if not float(value).is_integer() or float(value) < least:
        raise ValueError(f"`{name}` must be a whole number, {least} or more, but is {value!r}.")
    return int(float(value)) if not isinstance(value, numbers.Integral) else int(value)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else count(name, value)


def micro_batch_size(value: Any) -> int | Literal["auto"] | None:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f'`micro_batch_size` must be "auto", a number of rows or None, but is {value!r}.')
    return "auto" if isinstance(value, str) else optional_count("micro_batch_size", value)


def step_cap(name: str, value: Any) -> int | None:
    """Return a cap on batches. As in Keras, 0 and -1 mean none."""
    return None if value in (0, -1) else optional_count(name, value)


def shuffle(value: Any) -> bool | str:
    if isinstance(value, str) and value != "batch":
        raise ValueError(f'`shuffle` must be True, False or "batch", but is {value!r}.')
    return value if isinstance(value, str) else bool(value)


def shuffle_seed(seed: Any) -> int:
    """Return `seed`, or draw one from the generator that `keras.utils.set_random_seed` seeds."""
    return random.getrandbits(31) if seed is None else count("seed", seed, least=0)


def verbosity(value: Any) -> int:
    if value == "auto":
        return 1
    if value is not None and not isinstance(value, numbers.Integral):
        raise ValueError(f'`verbose` must be "auto", 0, 1 or 2, but is {value!r}.')
    return int(value or 0)
