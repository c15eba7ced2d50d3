"""Reads a function's bytecode, in one spelling for all Python releases. Code typed at a prompt has no source."""

import bisect
import dis
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from types import CodeType, FrameType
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
_IDLE, _RETURN = ("NOP", "EXTENDED_ARG", "NOT_TAKEN"), ["LOAD_CONST", "RETURN_VALUE"]
_PRINTERS = ("print", "pprint", "print_msg", "debug", "info", "warning", "warn")
_EXITS = ("exit", "_exit", "kill", "raise_signal")
_FORMATTERS = frozenset(
    """
    float int str repr len round abs min max sum sorted list format join get items keys numpy item tolist mean std
    get_value convert_to_numpy time perf_counter now strftime getpid getenv exists isnan isfinite
    """.split()  # noqa: SIM905
)
_SYNONYMS = {
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    **dict.fromkeys(("CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD"), "CALL"),
}


def instructions(code: CodeType, offsets: range | None = None) -> Iterator[Op]:
    """Yield the instructions of `code`, without those of the functions inside it. Every jump is an "END"."""
    joins, effect = False, 0
    for each in dis.get_instructions(code):
        name, joins = _SYNONYMS.get(each.opname, each.opname), joins or each.is_jump_target
        effect += dis.stack_effect(each.opcode, each.arg)
        if name in _PADDING or (offsets is not None and each.offset not in offsets):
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


def statements(code: CodeType) -> Iterator[list[Op]]:
    """Yield the instructions of `code` and of the functions inside it, cut after each store, jump and dropped value."""
    for each in with_inner_code(code):
        statement = []
        for op in instructions(each):
            statement.append(op)
            if op.name.startswith(("STORE", "POP_TOP", "END", "RETURN")):
                yield statement
                statement = []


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


def names_in_loop(frame: FrameType) -> tuple[list[str], list[str]]:
    """Return the variables that the body of the `for` at which a frame stands reads first, and assigns to first."""
    ops = list(dis.get_instructions(frame.f_code))
    at = bisect.bisect_right(ops, frame.f_lasti, key=lambda each: each.offset) - 1
    head = next(each for each in ops[at:] if each.opname != "EXTENDED_ARG")
    is_read: dict[str, bool] = {}
    for op in instructions(frame.f_code, range(head.offset, head.argval if head.opname == "FOR_ITER" else 0)):
        if op.name in (*SCOPES, "STORE_LOCAL", "STORE_GLOBAL", "STORE_NAME"):
            is_read.setdefault(op.argument, op.name in SCOPES)
        elif isinstance(op.argument, CodeType):
            is_read = dict.fromkeys([*globals_in(op.argument), *op.argument.co_freevars], True) | is_read
    return [name for name in is_read if is_read[name]], [name for name in is_read if not is_read[name]]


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


@functools.lru_cache(maxsize=512)
def without_prints(code: CodeType, and_exits: bool = False) -> CodeType:
    """Return `code` without the statements that only print or log, nor the tests around them. It is not to be run.

    Args:
        and_exits: Whether those that only raise, or end the process, go too.
    """
    ops = [each for each in dis.get_instructions(code) if each.opname not in _IDLE]
    kept = ops
    while (span := _first_print(kept, code, and_exits) or _first_idle_jump(kept)) is not None:
        kept = [*kept[: span.start], *kept[span.stop :]]
    left, raw = {each.offset for each in kept}, bytearray(code.co_code)
    starts = [*(each.offset for each in ops), len(raw)]
    for start, end in itertools.pairwise(starts):
        if start not in left:  # with its caches, and with any EXTENDED_ARG before it
            start -= 2 * (start > 0 and raw[start - 2] == dis.EXTENDED_ARG)
            end -= 2 * (raw[end - 2] == dis.EXTENDED_ARG)
            raw[start:end] = bytes([dis.opmap["NOP"], 0]) * ((end - start) // 2)
    inner = tuple(without_prints(each, and_exits) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_code=bytes(raw), co_consts=inner)


def listing(code: CodeType) -> list[tuple[str, Any]]:
    """Return all that `code` does, in a form that comments, blank lines and the names of its locals leave alone."""
    ops = [each for each in dis.get_instructions(code) if each.opname not in _IDLE]
    while size := next((size for size in (1, 2) if _returns_none(ops[-size:]) == size), 0):
        ops = ops[:-size]  # the compiler copies the last `return None` into each branch
    numbers: dict[str, int] = {}

    def argument(each: dis.Instruction) -> Any:
        if _is_a_jump(each):
            target = _target(ops, each)
            return "return" if target == len(ops) or _returns_none(ops[target:]) else target
        if each.opcode in dis.haslocal or each.opcode in dis.hasfree:
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            return [
                code.co_varnames.index(name)
                if name in code.co_varnames[: code.co_argcount]
                else -numbers.setdefault(name, len(numbers) + 1)
                for name in names
            ]
        return code.co_consts[each.arg or 0] if each.opname == "KW_NAMES" else each.argval

    return [(each.opname.removesuffix("_BORROW"), argument(each)) for each in ops]


def _first_print(ops: Sequence[dis.Instruction], code: CodeType, or_exit: bool) -> slice | None:
    callees = (*_PRINTERS, *(_EXITS if or_exit else ()))
    for end in range(1, len(ops)):
        raises = or_exit and ops[end].opname == "RAISE_VARARGS" and ops[end].arg == 1
        if raises or (ops[end].opname == "POP_TOP" and ops[end - 1].opname.startswith("CALL")):
            start = _start_of_expression(ops, end)
            if start is not None and (raises or _only_calls(callees, ops[start:end], code)):
                return slice(start, end + 1)
    return None


def _only_calls(callees: Collection[str], ops: Sequence[dis.Instruction], code: CodeType) -> bool:
    ops = [each for each in ops if each.opname != "PUSH_NULL"]
    callee = [ops[0], *itertools.takewhile(lambda each: each.opname in ("LOAD_ATTR", "LOAD_METHOD"), ops[1:])]
    constants = [code.co_consts[each.arg or 0] for each in ops if each.opcode in dis.hasconst]
    to_a_file = any(type(each) is tuple and "file" in each for each in constants)
    return callee[-1].argval in callees and _is_harmless(ops[:-1]) and not to_a_file


def _is_harmless(ops: Sequence[dis.Instruction]) -> bool:
    """Tell whether an expression assigns nothing, and has no more calls than it names functions that only format."""
    calls = sum(each.opname.startswith("CALL") and "INTRINSIC" not in each.opname for each in ops)
    harmless = sum(each.opcode in dis.hasname and each.argval in _FORMATTERS for each in ops)
    return calls <= harmless and not any(each.opname.startswith("STORE") for each in ops)


def _first_idle_jump(ops: Sequence[dis.Instruction]) -> slice | None:
    """Find a jump that leads where the code would go anyway, with the test that it depends on."""
    for at, each in enumerate(ops):
        if each.opname.startswith(("POP_JUMP", "JUMP_FORWARD")):
            target = _target(ops, each)
            if target == at + 1 or (_returns_none(ops[at + 1 :]) and _returns_none(ops[target:])):
                start = _start_of_expression(ops, at)
                if start is not None and _is_harmless(ops[start:at]):
                    return slice(start, at + 1)
    return None


def _start_of_expression(ops: Sequence[dis.Instruction], end: int) -> int | None:
    """Return where the values begin that an instruction takes off the stack, unless a jump lies between."""
    grown = 0
    for at in range(end, -1, -1):
        if at < end and (_is_a_jump(ops[at]) or ops[at + 1].is_jump_target):
            return None
        if (grown := grown + dis.stack_effect(ops[at].opcode, ops[at].arg)) >= 0:
            return at if grown == 0 else None
    return None


def _is_a_jump(op: dis.Instruction) -> bool:
    return op.opcode in dis.hasjrel or op.opcode in dis.hasjabs


def _target(ops: Sequence[dis.Instruction], jump: dis.Instruction) -> int:
    return bisect.bisect_left(ops, jump.argval, key=lambda each: each.offset)


def _returns_none(ops: Sequence[dis.Instruction]) -> int:
    """Return the length of the `return None` with which these instructions begin, or 0."""
    if not ops or ops[0].argval is not None:
        return 0
    return 1 if ops[0].opname == "RETURN_CONST" else 2 * ([each.opname for each in ops[:2]] == _RETURN)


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
