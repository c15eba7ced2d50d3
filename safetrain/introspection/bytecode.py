"""Reads a function's bytecode, in one spelling for all Python releases. Code typed at a prompt has no source."""

import dis
import functools
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple


class Op(NamedTuple):
    """One instruction."""

    name: str
    argument: Any = None
    effect: int = 0
    """How much it grows the stack."""
    joins: bool = False
    """Whether a jump leads here, so that the value before it may be another."""


class Link(NamedTuple):
    """One step along an expression: `.key`, `[key]`, `[start:stop]` or `[expression]`. The key is what varies."""

    kind: Literal["attribute", "item", "slice", "lookup"]
    key: Any


class Load(NamedTuple):
    """A name and the constant attributes and keys after it, such as `self.config["rate"]`."""

    scope: Literal["global", "local"]
    root: str
    links: tuple[Link, ...]


SCOPES: dict[str, Literal["global", "local"]] = {"LOAD_GLOBAL": "global", "LOAD_LOCAL": "local"}
CALLED_ON_EVERY_STEP = ("numpy_function", "py_function")
"""The functions whose argument runs as plain Python on every step, so that a trace bakes in nothing that it reads."""

_PADDING = ("EXTENDED_ARG", "NOP", "KW_NAMES", "PRECALL", "MAKE_CELL", "LOAD_CLOSURE", "LOAD_FAST_AND_CLEAR")
_SYNONYMS = {
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    **dict.fromkeys(("CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD"), "CALL"),
}


def instructions(code: CodeType) -> Iterator[Op]:
    """Yield the instructions of `code`, without those of the functions inside it. Every jump is an "END"."""
    joins, effect = False, 0
    for each in dis.get_instructions(code):
        name, joins = _SYNONYMS.get(each.opname, each.opname), joins or each.is_jump_target
        effect += dis.stack_effect(each.opcode, each.arg)
        if name in _PADDING:
            continue
        if each.opcode in dis.haslocal or each.opcode in dis.hasfree:
            # One instruction may stand for two, as STORE_FAST_LOAD_FAST does.
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
            for verb, local in zip([*verbs, "LOAD", "LOAD"], names, strict=False):
                yield Op(f"{verb}_LOCAL", local, {"LOAD": 1, "STORE": -1, "DELETE": 0}[verb], joins)
        elif each.opcode in dis.hasname and name not in ("LOAD_GLOBAL", "LOAD_ATTR", "IMPORT_NAME"):
            yield Op(name if name.startswith(("STORE", "DELETE")) else "OTHER_NAME", each.argval, effect, joins)
        elif each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
            yield Op("END", None, effect, joins)
        elif name in ("DUP_TOP", "DUP_TOP_TWO"):
            yield Op("COPY", effect, effect, joins)
        elif name == "LOAD_CONST" and isinstance(each.argval, slice):  # from Python 3.14 on
            yield from _built_slice(each.argval, joins)
        elif name.startswith("INPLACE_") or (name == "BINARY_OP" and each.argrepr.endswith("=")):
            yield Op("IN_PLACE", each.argval, effect, joins)
        else:
            yield Op(
                "BINARY_SUBSCR" if name == "BINARY_OP" and each.argrepr == "[]" else name, each.argval, effect, joins
            )
        joins, effect = False, 0


def catches_errors(code: CodeType) -> bool:
    """Tell whether `code` has a `try` statement. A `with` is none."""
    names = [each.opname for each in dis.get_instructions(code)]
    handlers = (after for name, after in itertools.pairwise(names) if name == "PUSH_EXC_INFO")
    return "SETUP_FINALLY" in names or any(each != "WITH_EXCEPT_START" for each in handlers)


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and then the functions, lambdas and comprehensions inside it, however deep."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)


@functools.lru_cache(maxsize=512)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Return the names of the attributes and the globals that `code`, or any code inside it, mentions."""
    return tuple({name: None for each in with_inner_code(code) for name in each.co_names})


@functools.lru_cache(maxsize=512)
def globals_in(code: CodeType) -> tuple[str, ...]:
    """Return the names of the globals that `code`, or any code inside it, reads or assigns."""
    ops = (op for each in with_inner_code(code) for op in instructions(each))
    return tuple({op.argument: None for op in ops if op.name.endswith("_GLOBAL")})


@functools.lru_cache(maxsize=256)
def loads_in(code: CodeType) -> tuple[Load, ...]:
    """Return what `code` loads, in order, and then what the functions inside it load from outside themselves."""
    ops = list(instructions(code))
    found = [Load(SCOPES[op.name], op.argument, _links(ops, at + 1)) for at, op in enumerate(ops) if op.name in SCOPES]
    loads = [load for before, load in zip([None, *found], found, strict=False) if not _calls_on_every_step(before)]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            loads += [load for load in loads_in(inner) if load.scope == "global" or load.root in inner.co_freevars]
    return tuple(dict.fromkeys(loads))


def _built_slice(constant: slice, joins: bool) -> Iterator[Op]:
    bounds = [constant.start, constant.stop, *([] if constant.step is None else [constant.step])]
    yield from (Op("LOAD_CONST", bound, 1, joins and not number) for number, bound in enumerate(bounds))
    yield Op("BUILD_SLICE", len(bounds), 1 - len(bounds))


def _links(ops: Sequence[Op], start: int) -> tuple[Link, ...]:
    if ops[start].name == "LOAD_ATTR":
        return Link("attribute", ops[start].argument), *_links(ops, start + 1)
    if ops[start].name == "LOAD_CONST" and ops[start + 1].name == "BINARY_SUBSCR":
        return Link("item", ops[start].argument), *_links(ops, start + 2)
    return ()


def _calls_on_every_step(load: Load | None) -> bool:
    return load is not None and (load.links[-1].key if load.links else load.root) in CALLED_ON_EVERY_STEP
