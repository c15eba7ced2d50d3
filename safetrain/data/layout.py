"""What a batch looks like, in a form that is cheap to make, hash and compare once a step."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import tensorflow as tf

from safetrain.data.nests import Tree

# A stack this large makes a call's overhead negligible, and still fits in the processor's cache.
STACK_BYTES = 4 << 20
STACK_BATCHES = 1024
_EMPTY_STRING = 24  # bytes


class LeafSpec(NamedTuple):
    """The dtype and shape of a tensor."""

    dtype: tf.DType
    shape: tuple[int | None, ...]
    sparse: bool = False
    ragged_rank: int = 0
    splits_dtype: tf.DType | None = None

    @classmethod
    def of(cls, tensor: Any) -> "LeafSpec":
        shape = tuple(tensor.shape)
        if isinstance(tensor, tf.RaggedTensor):
            return cls(
                tensor.dtype, (int(tensor.nrows()), *shape[1:]), False, tensor.ragged_rank, tensor.row_splits.dtype
            )
        if isinstance(tensor, tf.SparseTensor):
            return cls(tensor.dtype, tuple(tensor.dense_shape.numpy().tolist()), sparse=True)
        is_text = not isinstance(tensor, tf.Tensor) and tensor.dtype.kind in "OSU"
        return cls(tf.string if is_text else tf.as_dtype(tensor.dtype), shape)

    @property
    def dense(self) -> bool:
        return not (self.sparse or self.ragged_rank)

    @property
    def nbytes(self) -> int:
        """The size of a dense tensor, with a guess for each string."""
        return math.prod(size or 1 for size in self.shape) * (1024 if self.dtype == tf.string else self.dtype.size)

    def type_spec(self) -> tf.TypeSpec:
        if self.sparse:
            return tf.SparseTensorSpec(self.shape, self.dtype)
        if self.ragged_rank:
            return tf.RaggedTensorSpec(self.shape, self.dtype, self.ragged_rank, self.splits_dtype)
        return tf.TensorSpec(self.shape, self.dtype)

    def __str__(self) -> str:
        kind = "sparse " if self.sparse else "ragged " if self.ragged_rank else ""
        return f"{kind}{self.dtype.name}{list(self.shape)}"


class StaticLeaf(NamedTuple):
    """A leaf that is no tensor, and so is part of the trace. Its type keeps 1, 1.0 and True apart."""

    kind: type
    value: Any

    def __str__(self) -> str:
        return repr(self.value)


NOTHING = StaticLeaf(type(None), None)


class Layout(NamedTuple):
    """The structure, dtypes and shapes of a batch, without its values."""

    tree: Tree
    leaves: tuple[LeafSpec | StaticLeaf, ...]

    @classmethod
    def of(cls, tree: Tree, leaves: Sequence[Any]) -> "Layout":
        return cls(tree, tuple([NOTHING if leaf is None else LeafSpec.of(leaf) for leaf in leaves]))

    @property
    def specs(self) -> list[LeafSpec]:
        return [leaf for leaf in self.leaves if isinstance(leaf, LeafSpec)]

    @property
    def rows(self) -> int | None:
        """The batch size."""
        return next((spec.shape[0] for spec in self.specs if spec.shape), None)

    @property
    def capacity(self) -> int:
        """The most batches in a stack. One with long strings holds fewer."""
        return self.capacity_with(0)

    def capacity_with(self, text_bytes: int) -> int:
        """Return the batches in a stack, if the strings of each are so long in all."""
        specs = [
            spec._replace(dtype=tf.uint8, shape=(*spec.shape, _EMPTY_STRING)) if spec.dtype == tf.string else spec
            for spec in self.specs
        ]
        return stack_capacity([*specs, LeafSpec(tf.uint8, (text_bytes,))] if text_bytes else specs)

    def fill(self, tensors: Sequence[Any]) -> list[Any]:
        """Return all leaves, given those that are tensors."""
        remaining = iter(tensors)
        return [next(remaining) if isinstance(leaf, LeafSpec) else leaf.value for leaf in self.leaves]


def is_batched(leaf: Any, rows: int | None) -> TypeGuard[LeafSpec]:
    """Tell whether a leaf is a tensor whose first axis is that of a batch of so many rows."""
    return isinstance(leaf, LeafSpec) and leaf.shape[:1] == (rows,)


def stack_capacity(specs: Sequence[LeafSpec]) -> int:
    """Return how many sets of such tensors go into one stack; 1 means that they aren't stacked."""
    if not all(spec.dense and None not in spec.shape for spec in specs):
        return 1
    return max(1, min(STACK_BATCHES, STACK_BYTES // max(1, sum(spec.nbytes for spec in specs))))
