"""The Python state that can be reached from an object: plain values with their checksums, generators and variables."""

from collections.abc import Collection
from typing import Any

import tensorflow as tf

from safetrain._private import models
from safetrain._private.editions import kinds
from safetrain.fingerprints.values import checksum
from safetrain.introspection.authorship import is_users
from safetrain.introspection.walk import KERAS_OWNERS, VARIABLES, Children, Slot, Walk, attributes
from safetrain.variables import raw, variables_of


class Reach(Walk):
    """A walk that takes each plain value, such as a list of numbers, as a whole.

    Args:
        tracked: The ids of the variables, and of their owners, that a checkpoint holds already.
        into_layers: Whether to look at the attributes of tracked layers.
    """

    def __init__(self, root: Any, tracked: Collection[int], *, into_code: bool, into_layers: bool = False) -> None:
        self._tracked, self._into_layers = tracked, into_layers
        super().__init__(root, into_code=into_code)

    def visit(self, slot: Slot) -> None:
        if isinstance(slot.value, VARIABLES) and id(raw(slot.value)) in self._tracked:
            return  # reading one may be a collective
        slot.checksum = checksum(slot.value) if slot.path else None
        super().visit(slot)

    def children(self, slot: Slot) -> Children | None:
        if slot.checksum is not None:
            return None
        return self._of_owner(slot.value) if isinstance(slot.value, KERAS_OWNERS) else super().children(slot)

    def _of_owner(self, owner: Any) -> Children | None:
        if id(owner) not in self._tracked:
            return enumerate(variables_of(owner))
        if not (self._into_layers and isinstance(owner, kinds.Layer)):
            return None
        is_own_class = is_users(type(owner))
        settings = [
            (name, value)
            for name, value in attributes(owner).items()
            if name[0] != "_" and (isinstance(value, (int, float)) or (is_own_class and _is_setting(name, value)))
        ]
        return [*settings, *enumerate(models.direct_sublayers(owner)), ("__class__", type(owner))]


def _is_setting(name: str, value: Any) -> bool:
    """Tell whether a layer's attribute is the user's own, and not one that `compile` or tracing has set."""
    is_set_by_keras = name in ("loss", "optimizer") or name.endswith("_function")
    return not (is_set_by_keras or isinstance(value, (*KERAS_OWNERS, *VARIABLES)) or tf.is_symbolic_tensor(value))
