"""The outside values that a function's code names, read from its bytecode, since a prompt has no source."""

import dis
import functools
from types import CodeType
from typing import Any, Literal, NamedTuple


class Hop(NamedTuple):
    """One `.key` or `[key]` of an expression."""

    kind: Literal["attribute", "item"]
    key: Any


class Path(NamedTuple):
    """An expression such as `self.config["rate"]`."""

    scope: Literal["global", "local"]
    root: str
    hops: tuple[Hop, ...]


_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF")


@functools.lru_cache(maxsize=256)
def paths_in(code: CodeType) -> tuple[tuple[Path, ...], frozenset[str]]:
    """Return the paths that `code` and the functions inside it load, and every word that may be an attribute."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    paths = []
    for index, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            paths.append(Path("global", instruction.argval, _hops(instructions[index + 1 :])))
        elif any(load in instruction.opname for load in _LOCAL_LOADS):
            # Python 3.13 fuses two instructions into one; only the second name's path goes on.
            *others, last = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            paths += [Path("local", name, ()) for name in others]
            paths.append(Path("local", last, _hops(instructions[index + 1 :])))
    # What tf.numpy_function calls runs on every step, as plain Python, and may change what it likes.
    paths = [path for before, path in zip([None, *paths], paths, strict=False) if not _runs_python(before)]
    words = set(code.co_names)
    if words & {"getattr", "hasattr"}:
        words |= {constant for constant in code.co_consts if isinstance(constant, str)}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_paths, inner_words = paths_in(constant)
            paths += [path for path in inner_paths if path.scope == "global" or path.root in constant.co_freevars]
            words |= inner_words
    return tuple(dict.fromkeys(paths)), frozenset(words)


def _runs_python(path: Path | None) -> bool:
    return path is not None and (path.hops[-1].key if path.hops else path.root) in ("numpy_function", "py_function")


def _hops(following: list[dis.Instruction]) -> tuple[Hop, ...]:
    hops, index = [], 0
    while index + 1 < len(following):
        this, after = following[index : index + 2]
        if this.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            hops.append(Hop("attribute", this.argval))
        elif this.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and (
            after.opname == "BINARY_SUBSCR" or after.argrepr == "[]"
        ):
            hops.append(Hop("item", this.argval))
            index += 1
        else:
            break
        index += 1
    return tuple(hops)
