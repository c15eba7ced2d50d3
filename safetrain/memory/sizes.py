"""Parsing and formatting of memory sizes, such as "8GiB" and "80%"."""

import math
import numbers
import re
from fractions import Fraction

from safetrain.memory.room import capacity

Size = int | float | str

MIB = 2**20
GIB = 2**30

_SIZE = re.compile(r"(?P<number>[+-]?(?:\d+\.?\d*|\.\d+))\s*(?P<unit>[a-z%]*)", re.ASCII)
_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_FORMS = 'Write a size such as "8GiB" or "512m", or a share of the memory such as "80%".'


def parse_size(size: Size) -> int:
    """Return the bytes in a size: a number of bytes, a share of what the process may use, or text.

    "GB" counts in thousands. "GiB" and a bare "G" count in 1024s, as they do for Docker and SLURM.

    >>> parse_size("1.5 GiB")
    1610612736

    Raises:
        ValueError: If the size isn't positive, or has no unit, since "8" could mean bytes or GiB.
        TypeError: If it is neither a number nor text.
    """
    if isinstance(size, str):
        nbytes = _from_text(size)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        nbytes = _from_number(size)
    else:
        raise TypeError(f"A memory size is a number or text, not {size!r}. {_FORMS}")
    if nbytes < 1:
        raise ValueError(f"A memory size must be positive, and {size!r} is not. {_FORMS}")
    return nbytes


def parse_limit(limit: Size | None) -> int | None:
    """Return the bytes in a limit, or None for "auto" and None, which state no number."""
    return None if limit is None or limit == "auto" else parse_size(limit)


def format_size(n: int) -> str:
    """Return a number of bytes as people read it, such as "312 MiB" or "1.5 GiB"."""
    value, unit = float(n), "B"
    for larger in ("KiB", "MiB", "GiB", "TiB"):
        if abs(value) < 1023.5:
            break
        value, unit = value / 1024, larger
    decimals = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{round(value, decimals):g} {unit}"


def _from_text(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None or match["unit"] not in {*_UNITS, "%", ""}:
        raise ValueError(f"{text!r} is not a memory size. {_FORMS}")
    number, unit = Fraction(match["number"]), match["unit"]
    if unit == "%":
        return _from_share(float(number / 100), text)
    if unit:
        return int(number * _UNITS[unit])
    if number < 1:
        return _from_share(float(number), text)
    digits = match["number"]
    raise ValueError(f'The memory size {text!r} has no unit. Write "{digits}GiB", "{digits}MiB" or "{digits}B".')


def _from_number(number: float) -> int:
    if isinstance(number, numbers.Integral):
        return int(number)
    if not math.isfinite(number):
        raise ValueError(f"{number!r} is not a memory size. {_FORMS}")
    # Nobody means 1.5 bytes, but 8e9 is a fair way to write 8 GB.
    return int(number) if number >= MIB else _from_share(number, number)


def _from_share(share: float, as_given: Size) -> int:
    if share > 1:
        raise ValueError(f"As a share of the memory, {as_given!r} is more than all of it. {_FORMS}")
    return int(share * capacity())
