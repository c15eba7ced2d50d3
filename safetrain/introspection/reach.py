"""The Python state that can be reached from an object: plain values with their checksums, generators and variables."""

from collections.abc import Collection
from typing import Any

import tensorflow as tf

from safetrain import packages
from safetrain._private import models
from safetrain._private.editions import kinds
from safetrain.fingerprints.values import checksum
from safetrain.introspection.authorship import is_users
from safetrain.introspection.libraries import holds_state, is_followed
from safetrain.introspection.walk import CODE, KERAS_OWNERS, VARIABLES, Children, Slot, Walk, attributes
from safetrain.variables import raw, variables_of

REMEMBERED = {
    "History": ("history", "epoch"),
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "CSVLogger": ("keys",),
    **models.REMEMBERED_PRIVATELY,
}
"""What Keras's callbacks carry from epoch to epoch. The rest they set up themselves."""

_SET_UP_BY_KERAS = ("min_delta", "monitor_op", "writer", "csv_file", "append", "append_header")
# Nothing larger could be saved, so a sample is enough to notice that it has changed.
COMPARED_WHOLE = 64 << 20
_MOST_INSTALLED_DEPTH, _MOST_INSTALLED_SLOTS = 6, 20_000


class Reach(Walk):
    """A walk that takes each plain value, such as a list of numbers, as a whole. It goes into installed code too.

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
        slot.checksum = checksum(slot.value, COMPARED_WHOLE) if slot.path else None
        super().visit(slot)

    def children(self, slot: Slot) -> Children | None:
        if slot.checksum is not None:
            return None
        if isinstance(slot.value, kinds.Callback):
            return self._of_callback(slot.value, is_root=not slot.path)
        return self._of_owner(slot.value) if isinstance(slot.value, KERAS_OWNERS) else super().children(slot)

    def enters(self, slot: Slot) -> bool:
        if super().enters(slot):
            return True
        if not (is_followed if isinstance(slot.value, CODE) else holds_state)(slot.value) or is_a_handle(slot.value):
            return False
        installed = [
            each for each in slot.ancestors() if holds_state(each.value) and not super(Reach, self).enters(each)
        ]
        return len(installed) < _MOST_INSTALLED_DEPTH and len(self.slots) < _MOST_INSTALLED_SLOTS

    def _of_callback(self, callback: Any, *, is_root: bool) -> Children:
        remembered = remembered_by(callback)
        own = {
            name: each for name, each in attributes(callback).items() if name not in _SET_UP_BY_KERAS or not remembered
        }
        if type(callback).__module__.partition(".")[0] in (*packages.KERAS, "safetrain"):
            own = {
                name: each
                for name, each in own.items()
                if name in remembered or callable(each) or isinstance(each, str)
            }
        # A checkpoint has a place of its own for what the fit's own callbacks remember.
        kept = {name: each for name, each in own.items() if not (is_root and name in remembered)}
        return {**kept, "__class__": type(callback)}.items()

    def _of_owner(self, owner: Any) -> Children | None:
        if id(owner) not in self._tracked:
            return enumerate(variables_of(owner))
        if not (self._into_layers and isinstance(owner, kinds.Layer)):
            return None
        is_own_class = is_users(type(owner)) or is_followed(owner)
        settings = [
            (name, value)
            for name, value in attributes(owner).items()
            if name[0] != "_" and (isinstance(value, (int, float)) or (is_own_class and _is_setting(name, value)))
        ]
        return [*settings, *enumerate(models.direct_sublayers(owner)), ("__class__", type(owner))]


def remembered_by(callback: Any) -> list[str]:
    return [name for kind, names in REMEMBERED.items() if isinstance(callback, kinds.callback(kind)) for name in names]


def is_a_handle(value: Any) -> bool:
    """Tell whether a library's object leads to something outside the program: a file, a bar, a figure or a server."""
    kind = type(value)
    is_one = any(hasattr(kind, name) for name in ("close", "flush", "writerow", "acquire", "savefig", "figure"))
    return (
        is_one or kind.__module__.startswith(("matplotlib", "IPython", "rich", "logging", "keras.src.utils"))
    ) and not is_followed(value)


def _is_setting(name: str, value: Any) -> bool:
    """Tell whether a layer's attribute is the user's own, and not one that `compile` or tracing has set."""
    is_set_by_keras = name in ("loss", "optimizer", "history") or name.endswith("_function")
    return not (is_set_by_keras or isinstance(value, (*KERAS_OWNERS, *VARIABLES)) or tf.is_symbolic_tensor(value))
