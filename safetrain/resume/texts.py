"""The entries for texts that look like a path or a run's name, but that code uses for something else.

Such a text is spelled `A_NAME`, since where a run writes makes no other run. But "encoder/conv1" may pick a layer, and
"2024-01-31" some rows. So it counts after all, unless each statement that mentions it deals with files.
"""

import collections
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from safetrain.fingerprints.files import content_digest
from safetrain.introspection.bytecode import SCOPES, statements
from safetrain.introspection.uses import Uses
from safetrain.resume.entries import A_NAME, FILE_ENDING, Entries, add, spelled
from safetrain.resume.files import canonical

TEXT, FILE = "text in ", "file in "
WAYS_TO_WRITE = frozenset(("w", "a", "x", "wb", "ab", "wt", "at", "w+", "a+"))

Purpose = Literal["writes", "reads", "computes"]

_WRITING = re.compile(r"save|write|dump|export|mkdir|makedirs|^to_(csv|json|pickle)|^log_|^copy(file|tree)|^unlink")
_READING = re.compile(r"load|read|open|glob|exists|^(path|Path|listdir|isfile|restore)$")
_OF_A_NAME = re.compile(r"path|dir$|directory|file|folder|stamp|uuid|(^|_)(run|job|exp|experiment)(_|$)", re.IGNORECASE)
_FIELD = r"{.*?}|%\d*\.?\d*[dfs]"
_MOST_ITEMS = 16


class _Text(NamedTuple):
    place: str
    word: str
    """What the code calls it: the last name or key on the way to it. A constant is its own word."""
    text: str


def of_argument(name: str, value: Any) -> Entries:
    """Return the entry for an argument of a library's object, such as a callback's `monitor`."""
    return {} if all(_is_a_name(each, ()) for each in _texts(name, value)) else {TEXT + name: value}


class Texts:
    """The texts that look like names among those that some code holds or spells out.

    Args:
        with_rows: Whether lists and dicts of several items count. Those of a data set are compared as its rows.
    """

    def __init__(self, uses: Uses, *, with_rows: bool = True) -> None:
        values = [(name, each) for name, each in uses.values if with_rows or not _has_rows(each)]
        self._texts = [each for name, value in values for each in _texts(name, value)]
        self._texts += [_Text("its code", each, each) for each in sorted(uses.texts) if spelled(each) == A_NAME]
        self._purposes = _purposes(uses) if self._texts else {}

    def computed_with(self) -> Entries:
        """Describe those that may have a say in a result."""
        entries: Entries = {}
        for each in self._texts:
            if not _is_a_name(each, self._purposes.get(each.word, ())):
                add(entries, TEXT + each.place, each.text)
        return entries

    def all(self) -> set[str]:
        return {each.text for each in self._texts}

    def written_to(self) -> set[str]:
        return {each.text for each in self._texts if "writes" in self._purposes.get(each.word, ())}

    def files_read(self, written: Collection[str]) -> Entries:
        """Describe the contents of the files that they name, but for those that the run itself writes."""
        entries: Entries = {}
        for each in self._texts:
            if os.path.isfile(each.text) and not any(_is_under(each.text, path) for path in written):
                add(entries, FILE + each.place, content_digest(each.text))
        return entries


def _has_rows(value: Any) -> bool:
    return isinstance(value, (list, tuple, Mapping)) and len(value) > 1


def _texts(place: str, value: Any) -> Iterator[_Text]:
    if isinstance(value, (list, tuple)) and len(value) <= _MOST_ITEMS:
        yield from (text for each in value for text in _texts(place, each))
    elif isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        yield from (text for key, each in value.items() for text in _texts(f"{place}[{key!r}]", each))
    elif isinstance(value, (str, os.PathLike)) and spelled(value) == A_NAME:
        word = ["", *re.findall(r"[^\W\d]\w*", place)][-1]
        yield _Text(place, word, os.fsdecode(value) if isinstance(value, str) else os.path.abspath(value))


def _is_a_name(text: _Text, purposes: Collection[Purpose]) -> bool:
    if re.search(FILE_ENDING, text.text) or os.path.isabs(text.text) or os.path.exists(text.text):
        return True
    is_called_one = text.word != text.text and _OF_A_NAME.search(text.word)
    return bool(is_called_one) or ("writes" in purposes and "computes" not in purposes)


def _is_under(path: str, written: str) -> bool:
    """Tell whether a text that is written to may lead to a path: as a pattern, a folder, a prefix or an ending."""
    pattern = ".*".join(map(re.escape, re.split(_FIELD, canonical(written))))
    return re.search(pattern, canonical(path)) is not None


def _purposes(uses: Uses) -> dict[str, set[Purpose]]:
    """Return, for each name and constant in the code, what the statements that mention it do."""
    found: dict[str, set[Purpose]] = collections.defaultdict(set)
    passed_to: dict[str, set[str]] = collections.defaultdict(set)
    helpers = {code.co_name: code.co_varnames[: code.co_argcount] for _, code in uses.functions}
    for statement in (each for _, code in uses.functions for each in statements(code)):
        names = {op.argument for op in statement if op.name in (*SCOPES, "LOAD_ATTR")} - {"self"}
        constants = tf.nest.flatten([op.argument for op in statement if op.name == "LOAD_CONST"])
        words = names | {each for each in constants if isinstance(each, str)}
        # What is assigned to a name, or passed to a helper, goes on to whatever is done with it there.
        onward = {name for each in names & helpers.keys() for name in helpers[each]} - {"self"}
        onward |= {statement[-1].argument} if statement[-1].name in ("STORE_LOCAL", "STORE_ATTR") else set()
        purposes: set[Purpose] = set() if onward else {"computes"}
        if any(map(_WRITING.search, names - helpers.keys())) or (names & {"open", "File"} and words & WAYS_TO_WRITE):
            purposes, onward = {"writes"}, set()
        elif any(map(_READING.search, names - helpers.keys())):
            purposes, onward = {"reads"}, onward if names.isdisjoint(("open", "load")) else set()
        for word in words:
            found[word] |= purposes
            passed_to[word] |= onward
    while changed := [(word, to) for word, names in passed_to.items() for to in names if found[to] - found[word]]:
        for word, to in changed:
            found[word] |= found[to]
    return found
