"""An exact checksum of a traced function: two that share one compute the same from the same inputs and captures."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from safetrain._private import functions

# These hold generated names, and have no say in what a function computes when it is called.
_LABELS = ("_gradient_op_type", "_user_specified_name")


def exact_digest(trace: Any) -> bytes:
    """Hash each op in order, with its inputs, its device and its attributes, constants included. Names are left out."""
    library = functions.definitions(trace)

    @functools.cache
    def of(name: str) -> bytes:
        return _of_definition(library[name], of) if name in library else name.encode()

    return of(next(iter(library)))


def _of_definition(definition: Any, of_function: Callable[[str], bytes]) -> bytes:
    signature, digest = definition.signature, hashlib.blake2b(digest_size=20)
    numbers = {each.name: number for number, each in enumerate([*signature.input_arg, *definition.node_def])}

    def source(name: str) -> str:
        node, _, output = name.removeprefix("^").removeprefix("loc:@").partition(":")
        return f"{numbers.get(node, node)}:{output}"

    def attribute(name: str, value: Any) -> Any:
        if name == "_class":
            return sorted(source(each.decode()) for each in value.list.s)
        if called := [each for each in (value.func, *value.list.func) if each.name]:
            return [(of_function(each.name), attributes(each.attr)) for each in called]
        return value.SerializeToString(deterministic=True)

    def attributes(named: Any) -> list[Any]:
        return [(name, attribute(name, named[name])) for name in sorted(named) if name not in _LABELS]

    def add(*parts: Any) -> None:
        digest.update(repr(parts).encode())

    for number, argument in enumerate(signature.input_arg):
        labels = attributes(definition.arg_attr[number].attr) if number in definition.arg_attr else []
        add(argument.type, [each.SerializeToString() for each in argument.handle_data], labels)
    for node in definition.node_def:
        data = [source(name) for name in node.input if not name.startswith("^")]
        after = sorted(source(name) for name in node.input if name.startswith("^"))
        add(node.op, node.device, data, after, attributes(node.attr))
    add([source(definition.ret[output.name]) for output in signature.output_arg], attributes(definition.attr))
    add(sorted(map(source, definition.control_ret.values())))
    return digest.digest()
