"""Which layout to trace for a batch: its exact one first, then one that leaves open what really varies."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from safetrain.data.layout import Layout, LeafSpec, StaticLeaf


@dataclass
class _Family:
    """The layouts that differ in sizes alone."""

    first: Layout
    varying: set[tuple[int, int]] = field(default_factory=set)
    """The (leaf, axis) pairs in which some layout has differed from the first."""
    batch_sizes: list[tuple[int | None, ...]] = field(default_factory=list)


class Signatures:
    """The layouts that a step has met, from which follow the axes that its next trace leaves open.

    The batch axis stays static for the first `batch_sizes` sizes, because steps read `x.shape[0]` and Keras weighs
    losses by it. If `bucketed`, axis 1 stays static in batches of the first size.
    """

    def __init__(self, batch_sizes: int, bucketed: bool = False) -> None:
        self._batch_sizes, self._bucketed = batch_sizes, bucketed
        self._families: dict[Hashable, _Family] = {}

    def clear(self) -> None:
        self._families.clear()

    def has_new_inner_shape(self, layout: Layout) -> bool:
        """Tell whether `layout` would open an axis other than the batch's."""
        family = self._families.get(_without_sizes(layout))
        return family is not None and any(axis for _, axis in _differing(layout, family.first) - family.varying)

    def relax(self, layout: Layout, *, fully: bool = False) -> Layout:
        """Note `layout`, and return the one to trace for it. `fully` opens in all leaves what varied in any."""
        family = self._families.setdefault(_without_sizes(layout), _Family(layout))
        family.varying |= _differing(layout, family.first)
        sizes = tuple(spec.shape[0] for spec in layout.specs if spec.shape)
        if sizes not in family.batch_sizes and len(family.batch_sizes) < self._batch_sizes:
            family.batch_sizes.append(sizes)
        if fully:
            axes = {axis for _, axis in family.varying}
            return _opened(layout, {(position, axis) for position in range(len(layout.leaves)) for axis in axes})
        static = set()
        if sizes in family.batch_sizes:
            static = {0, 1} if self._bucketed and sizes == family.batch_sizes[0] else {0}
        return _opened(layout, {(position, axis) for position, axis in family.varying if axis not in static})


def describe_change(old: Layout, new: Layout, names: Sequence[str]) -> str:
    """Say what first tells two layouts apart. `names` are those of the new one's leaves."""
    if old.tree != new.tree:
        return f"the structure of its arguments keeps changing, and is now {', '.join(n for n in names if n != 'None')}"
    for name, before, after in zip(names, old.leaves, new.leaves, strict=True):
        if before == after:
            continue
        if isinstance(before, StaticLeaf) and isinstance(after, StaticLeaf) and hasattr(after.value, "describe_change"):
            return after.value.describe_change(before.value)
        return f"`{name}` keeps changing: it was {before}, and is now {after}"
    return ""


def _differing(layout: Layout, first: Layout) -> set[tuple[int, int]]:
    return {
        (position, axis)
        for position, (leaf, other) in enumerate(zip(layout.leaves, first.leaves, strict=True))
        if isinstance(leaf, LeafSpec) and isinstance(other, LeafSpec)
        for axis, size in enumerate(leaf.shape)
        if size != other.shape[axis]
    }


def _without_sizes(layout: Layout) -> Layout:
    leaves = (
        leaf._replace(shape=(None,) * len(leaf.shape)) if isinstance(leaf, LeafSpec) else leaf for leaf in layout.leaves
    )
    return Layout(layout.tree, tuple(leaves))


def _opened(layout: Layout, axes: set[tuple[int, int]]) -> Layout:
    leaves = (
        leaf._replace(shape=tuple(None if (position, axis) in axes else size for axis, size in enumerate(leaf.shape)))
        if isinstance(leaf, LeafSpec)
        else leaf
        for position, leaf in enumerate(layout.leaves)
    )
    return Layout(layout.tree, tuple(leaves))
