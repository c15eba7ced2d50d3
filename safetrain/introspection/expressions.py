"""Finds the expressions that a function reads, such as `self.config["rate"]`, and what it does with each.

An instruction that isn't understood here errs on the side of more: the value before it counts as used whole, and a
name in it as an attribute of anything.
"""

import collections
import functools
import inspect
import re
from collections.abc import Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple

from safetrain.introspection.bytecode import SCOPES, Link, Op, instructions


class Expression(NamedTuple):
    """A name that some code reads, and the links that it follows from there."""

    scope: Literal["global", "local", "module"]
    root: str
    links: tuple[Link, ...] = ()
    use: Literal["whole", "argument", "unread"] = "whole"
    """It is "unread" if the code only writes into its value, or gives it a name whose uses are listed too."""
    callee: str = ""
    """The last name of the function whose argument it is."""


class Analysis(NamedTuple):
    """The expressions that one piece of code reads, and the names that it assigns."""

    expressions: tuple[Expression, ...]
    loose_names: frozenset[str]
    """Attributes that it reads of something else, such as a call's result."""
    assigned: frozenset[str]
    """The local names that it assigns to."""


_END = Op("END")


@functools.lru_cache(maxsize=1024)
def analyse(code: CodeType, inner_names: frozenset[str] = frozenset()) -> Analysis:
    """Return what `code` reads, together with the functions inside it that have one of the `inner_names`."""
    ops = [*instructions(code), *[_END] * 5]
    stores = collections.Counter(op.argument for op in ops if op.name == "STORE_LOCAL")
    nicknames = {name for name, count in stores.items() if count == 1} - {*parameters(code), *code.co_freevars}
    found, loose, aliases = _read(ops, nicknames)
    assigned = set(stores)
    loose |= _names_in_text(code, ops)
    if "super" in code.co_names and code.co_argcount:
        found.append(Expression("local", code.co_varnames[0]))
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner.co_name in inner_names:
            part = analyse(inner, inner_names)
            found += [_seen_from_outside(each, inner) for each in part.expressions]
            loose |= part.loose_names
            assigned |= part.assigned.intersection(inner.co_freevars)
    expressions = dict.fromkeys(_expanded(each, aliases) for each in found)
    return Analysis(tuple(expressions), frozenset(loose), frozenset(assigned))


def parameters(code: CodeType) -> tuple[str, ...]:
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def _names_in_text(code: CodeType, ops: Sequence[Op]) -> set[str]:
    """Return the attributes that constants name, for `attrgetter`, `str.format` or a class pattern of `match`."""
    constants = [each for whole in code.co_consts for each in (whole if type(whole) is tuple else [whole])]
    text = " ".join(each for each in constants if isinstance(each, str))
    if "attrgetter" in code.co_names or any(op.name == "MATCH_CLASS" for op in ops):
        return set(re.findall(r"\w+", text))
    return {name for field in re.findall(r"{[\w.]+", text) for name in field.split(".")[1:]}


def _read(ops: Sequence[Op], nicknames: set[str]) -> tuple[list[Expression], set[str], dict[str, Expression]]:
    """Return the expressions, the loose names, and what each of the `nicknames` that is an alias stands for."""
    found, loose, aliases, index = [], set(), {}, 0
    while index < len(ops):
        op = ops[index]
        if op.name in SCOPES:
            expression, index = _expression_at(ops, index)
            if (after := ops[index]).name == "STORE_LOCAL" and after.argument in nicknames and not after.joins:
                aliases[after.argument] = expression
                found.append(expression._replace(use="unread"))
            else:
                found.append(_with_use(expression, ops, index))
            continue
        if op.name == "IMPORT_NAME":
            found.append(Expression("module", op.argument))
        elif op.name == "OTHER_NAME":
            found.append(Expression("global", op.argument))
        if op.name == "OTHER_NAME" or (op.name == "LOAD_ATTR" and ops[index - 1].name != "COPY"):
            loose.add(op.argument)
        index += 1
    return found, loose, aliases


def _expression_at(ops: Sequence[Op], start: int) -> tuple[Expression, int]:
    """Return the expression that starts here, and the index after it."""
    links, index = [], start + 1
    while (found := _link_at(ops, index)) and not any(op.joins for op in ops[index : found[1]]):
        links.append(found[0])
        index = found[1]
    return Expression(SCOPES[ops[start].name], ops[start].argument, tuple(links)), index


def _link_at(ops: Sequence[Op], index: int) -> tuple[Link, int] | None:
    first, second, third, fourth = ops[index : index + 4]
    if first.name == "LOAD_ATTR":
        if first.argument == "get" and (found := _key_at(ops, index + 1)):
            end = found[1] + (ops[found[1]].name == "LOAD_CONST")  # past a default
            if ops[end].name == "CALL" and sum(op.effect for op in ops[index : end + 1]) == 0:
                return found[0], end + 1
        return Link("attribute", first.argument), index + 1
    if first.name == second.name == "LOAD_CONST":
        if third.name == "BINARY_SLICE":
            return Link("slice", (first.argument, second.argument)), index + 3
        if (third.name, third.argument, fourth.name) == ("BUILD_SLICE", 2, "BINARY_SUBSCR"):
            return Link("slice", (first.argument, second.argument)), index + 4
    if (found := _key_at(ops, index)) and ops[found[1]].name == "BINARY_SUBSCR":
        return found[0], found[1] + 1
    return None


def _key_at(ops: Sequence[Op], index: int) -> tuple[Link, int] | None:
    if ops[index].name == "LOAD_CONST":
        return Link("item", ops[index].argument), index + 1
    if ops[index].name in SCOPES:
        expression, end = _expression_at(ops, index)
        return Link("lookup", expression), end
    return None


def _with_use(expression: Expression, ops: Sequence[Op], start: int) -> Expression:
    """Find the instruction that takes the expression's value off the stack."""
    depth = 1
    for index in range(start, len(ops)):
        op = ops[index]
        if op.name == "END" or op.joins:
            break
        if op.name == "CALL" and depth + op.effect < 1:
            callee, end = _callee(ops, index)
            return expression._replace(use="argument", callee=callee) if callee and end < start else expression
        is_update = op.name == "COPY" and op.argument == depth and (depth == 2 or ops[index + 1].name == "LOAD_ATTR")
        if (op.name, depth) in (("STORE_ATTR", 1), ("STORE_SUBSCR", 2)) or (is_update and _stores_back(ops, index)):
            return expression._replace(use="unread")
        depth += op.effect
        if depth <= 1 or op.name in ("COPY", "SWAP") or op.name.startswith("ROT_"):
            break
    return expression


def _stores_back(ops: Sequence[Op], start: int) -> bool:
    """Tell the copy that `a.b += c` makes from that of `a < b < c` or `(a := b)`."""
    following = [op.name for op in ops[start + 1 : start + 3]]
    return following[0] in ("LOAD_ATTR", "BINARY_SUBSCR") or following == ["COPY", "BINARY_SUBSCR"]


def _callee(ops: Sequence[Op], call: int) -> tuple[str, int]:
    """Return the last name of the function that an instruction calls, if it has one, and the index after it."""
    grown = 0
    for index in range(call, -1, -1):
        grown += ops[index].effect
        if ops[index].name == "END":
            break
        if grown >= 1:
            index += ops[index].name == "PUSH_NULL"
            if ops[index].name in SCOPES:
                callee, end = _expression_at(ops, index)
                last = callee.links[-1] if callee.links else Link("attribute", callee.root)
                return (last.key if last.kind == "attribute" else ""), end
            break
    return "", call


def _rewritten(expression: Expression, rewrite: Any) -> tuple[Link, ...]:
    return tuple(Link("lookup", rewrite(link.key)) if link.kind == "lookup" else link for link in expression.links)


def _seen_from_outside(expression: Expression, inner: CodeType) -> Expression:
    """Return an inner function's expression as the outer one has it, where the inner one's own names mean nothing."""
    is_own = expression.scope == "local" and expression.root not in inner.co_freevars
    links = _rewritten(expression, lambda key: _seen_from_outside(key, inner))
    return expression._replace(root="" if is_own else expression.root, links=links)


def _expanded(expression: Expression, aliases: dict[str, Expression]) -> Expression:
    links = _rewritten(expression, lambda key: _expanded(key, aliases))
    if expression.scope != "local" or expression.root not in aliases:
        return expression._replace(links=links)
    others = {name: each for name, each in aliases.items() if name != expression.root}
    start = _expanded(aliases[expression.root], others)
    return expression._replace(scope=start.scope, root=start.root, links=start.links + links)
