"""Class weights and sample weights, checked and turned into one weight a row."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from safetrain._private import editions
from safetrain._private.editions.behaviour import KerasBehaviour
from safetrain.data import nests
from safetrain.data.column import Column, Rows
from safetrain.data.columns import as_numpy
from safetrain.data.layout import LeafSpec


class ClassWeights:
    """The `class_weight` of a fit, checked, as a look-up from labels to sample weights."""

    def __init__(self, class_weight: Any, behaviour: KerasBehaviour) -> None:
        self._combines = behaviour.combines_weights
        try:
            self._weights = {int(label): float(weight) for label, weight in class_weight.items()}
        except (AttributeError, TypeError, ValueError):
            raise ValueError(
                f"`class_weight` must map classes to weights, as {{0: 1.0, 1: 5.0}} does, but is {class_weight!r}."
            ) from None

    def check(self, y: Any, sample_weight: Any) -> None:
        if sample_weight is not None and not self._combines:
            raise ValueError("`class_weight` and `sample_weight` can't be used together. Multiply one into the other.")
        if y is None:
            raise ValueError("`class_weight` needs labels, but the data has no `y`.")
        if isinstance(y, (tuple, list, Mapping)):
            raise ValueError("`class_weight` needs a model with a single output. Pass `sample_weight` for each output.")

    def of(self, labels: np.ndarray, sample_weight: np.ndarray | None) -> np.ndarray:
        """Return each label's class weight, times its sample weight if there is one."""
        if labels.ndim > 1:
            labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(axis=-1)
        classes, positions = np.unique(np.round(labels.astype(np.float64)), return_inverse=True)
        weights = np.array([self._weights.get(label, 1.0) for label in classes.tolist()], editions.floatx())
        weights = weights[positions].reshape(labels.shape)
        if sample_weight is not None:
            weights *= sample_weight.reshape(len(weights), *[-1] * (weights.ndim > 1), *[1] * (weights.ndim - 2))
        return weights

    def add_to(self, batch: Any) -> tuple[Any, Any, np.ndarray]:
        """Return a batch as `(x, y, sample_weight)`, with the class weights in the last."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        self.check(y, sample_weight)
        return (
            x,
            y,
            self.of(as_numpy(y, "y"), None if sample_weight is None else as_numpy(sample_weight, "sample_weight")),
        )


class ClassWeightColumn(Column):
    """A column of weights, worked out from the labels of each batch so that there is never an array of them all."""

    def __init__(self, labels: Column, by_sample: Column | None, weights: ClassWeights) -> None:
        if not labels.spec.dense:
            raise ValueError("`class_weight` needs dense labels. Pass `sample_weight` instead.")
        self._labels, self._by_sample, self._weights = labels, by_sample, weights
        self.spec = LeafSpec.of(np.empty(0, editions.floatx()))._replace(shape=labels.spec.shape[:-1] or (len(labels),))
        self.chunk_rows = labels.chunk_rows or (None if by_sample is None else by_sample.chunk_rows)
        self.is_fixed = labels.is_fixed and (by_sample is None or by_sample.is_fixed)

    def gather(self, rows: Rows) -> list[np.ndarray]:
        by_sample = None if self._by_sample is None else self._by_sample.gather(rows)[0]
        return [self._weights.of(self._labels.gather(rows)[0], by_sample)]


def one_for_each_output(sample_weight: Any, y: Any) -> Any:
    """Return `sample_weight` in the structure of `y`."""
    if sample_weight is None or not isinstance(y, (tuple, list, Mapping)):
        return sample_weight
    if isinstance(sample_weight, (tuple, list, Mapping)):
        names = [sorted(nests.leaf_names(nests.flatten(nest)[1], "")) for nest in (y, sample_weight)]
        if names[0] != names[1]:
            raise ValueError(
                f"`sample_weight` needs one array for each output: `y` has {names[0]}, and it has {names[1]}."
            )
        return sample_weight
    if (shape := np.shape(sample_weight))[1:] not in ((), (1,)):
        raise ValueError(
            f"A `sample_weight` that several outputs share needs the shape (n,) or (n, 1), but has {shape}. "
            "Pass one array for each output, in the structure of `y`."
        )
    return nests.map_leaves(lambda _: sample_weight, y)
