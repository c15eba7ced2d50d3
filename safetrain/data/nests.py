"""Nested tuples, lists and dicts, taken apart into leaves and a hashable tree."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple


class Branch(NamedTuple):
    """One tuple, list or dict of a nested structure. A child that is None is a leaf."""

    kind: type
    keys: tuple[Any, ...] | None
    children: tuple["Branch | None", ...]


Tree = Branch | None  # None stands for a leaf


def flatten(nest: Any, *, sequence: type = list) -> tuple[list[Any], Tree]:
    """Return the leaves of `nest` and its tree, in which each list has become a `sequence`."""
    leaves: list[Any] = []
    return leaves, _take_apart(nest, leaves, sequence)


def unflatten(tree: Tree, leaves: Iterable[Any]) -> Any:
    return _put_together(tree, iter(leaves))


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    leaves, tree = flatten(nest)
    return unflatten(tree, map(function, leaves))


def leaf_names(tree: Tree, root: str) -> list[str]:
    """Return the Python expression that reaches each leaf, such as `x['image'][0]`."""
    if tree is None:
        return [root]
    keys = tree.keys or range(len(tree.children))
    return [
        name for key, child in zip(keys, tree.children, strict=True) for name in leaf_names(child, f"{root}[{key!r}]")
    ]


def _take_apart(nest: Any, leaves: list[Any], sequence: type) -> Tree:
    if isinstance(nest, (tuple, list)):
        kind = sequence if isinstance(nest, list) else type(nest) if hasattr(nest, "_fields") else tuple
        return Branch(kind, None, tuple([_take_apart(item, leaves, sequence) for item in nest]))
    if isinstance(nest, Mapping) and not hasattr(nest, "tocsr"):  # SciPy's DOK matrix is a dict
        kind = OrderedDict if isinstance(nest, OrderedDict) else dict
        return Branch(kind, tuple(nest), tuple([_take_apart(item, leaves, sequence) for item in nest.values()]))
    leaves.append(nest)
    return None


def _put_together(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    items = [_put_together(child, leaves) for child in tree.children]
    if tree.keys is not None:
        return tree.kind(zip(tree.keys, items, strict=True))
    return tree.kind(*items) if hasattr(tree.kind, "_fields") else tree.kind(items)
