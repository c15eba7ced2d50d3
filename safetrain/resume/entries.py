"""The entries that describe a run: how a value is spelled in one, and how two runs' entries are compared."""

import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from safetrain.fingerprints.values import is_near

Entries = dict[str, Any]
"""By a name that can follow "its": a short text, one with a checksum, or a `Fingerprint`."""

A_NAME = "a path or a generated name"
A_FUNCTION = "a function of yours"
FILE_ENDING = r"\.(keras|h5|hdf5|ckpt|tf|csv|tsv|jsonl?|txt|log|np[yz]|pkl|pickle|pt|png|jpe?g|pdf|ya?ml|bin)$"
_GENERATED = r"\d{4}|\d\d[-:_]\d\d[-:_]\d\d|\b(?=[a-f]*\d)[0-9a-f]{6,}\b"
_NAME = re.compile(rf"/|{re.escape(os.sep)}|{FILE_ENDING}|(?=.*[^\d., ])(?=.{{6}}).*?({_GENERATED})")
_MOST_SHOWN = 3


class Difference(NamedTuple):
    """One way in which a saved run isn't this one."""

    name: str
    text: str
    """A clause, such as "its batch size is 32, and this run's is 8"."""


def spelled(value: Any) -> str | None:
    """Spell a number, a text or None. A text that may only name a file or a run is left to `texts`."""
    if value is None or isinstance(value, (bool, np.bool_, numbers.Integral)):
        return str(value)
    if isinstance(value, numbers.Real):
        return str(int(float(value))) if float(value).is_integer() else f"{float(value):.7g}"
    if isinstance(value, os.PathLike):
        return A_NAME
    if isinstance(value, str):
        return A_NAME if _NAME.search(value[:256]) else value
    return None


def add(entries: Entries, name: str, value: Any) -> None:
    while name in entries:  # two functions may each have their own `rate`
        name += "'"
    entries[name] = value


def is_same(saved: Any, present: Any) -> bool:
    if saved == present or not (isinstance(saved, dict) and isinstance(present, dict)):
        return bool(saved == present)
    is_alike = saved["checksum"] == present["checksum"] and len(saved["near"]) == len(present["near"])
    return is_alike and all(map(is_near, saved["near"], present["near"]))


def differences(saved: Mapping[str, Any], present: Mapping[str, Any], *, in_common: bool = False) -> list[Difference]:
    """Return the entries that differ, those with a value to show first. With `in_common`, only those in both."""
    if saved == present:
        return []
    shown, hashed = [], []
    for name in (name for name in present if name in saved and not is_same(saved[name], present[name])):
        if any(isinstance(each, dict) or "checksum" in str(each) for each in (saved[name], present[name])):
            hashed.append(Difference(name, f"its {name} is different"))
        else:
            shown.append(
                Difference(name, f"its {name} is {saved[name]!s:.60}, and this run's is {present[name]!s:.60}")
            )
    if in_common:
        return [*shown, *hashed]
    # A library's release may have more settings than another. The user's own names are in backticks.
    lacking = [Difference(name, f"it has no {name}") for name in present if name not in saved and "`" in name]
    extra = [Difference(name, f"this run lacks its {name}") for name in saved if name not in present and "`" in name]
    # Whatever else comes or goes follows from those.
    return [*shown, *hashed] or [*lacking, *extra][:1]


def in_words(found: Iterable[Difference], most: int = _MOST_SHOWN) -> str:
    texts = list(dict.fromkeys(each.text for each in found))
    return "; ".join([*texts[:most], *([f"and {len(texts) - most} more"] if len(texts) > most else [])])
