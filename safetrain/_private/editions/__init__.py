"""The seam between Keras 3 and Keras 2, which lives on as `tf_keras`.

An `Edition` answers every question on which the two differ, and `of` chooses it from a model or any other object.
`tf_keras` is imported only once the program has imported it.
"""

import abc
import functools
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import keras

from safetrain import packages
from safetrain._private.editions.keras_3 import Edition as Edition
from safetrain._private.editions.keras_3 import OptimizerView as OptimizerView

DEFAULT = Edition()


class EitherCallback(keras.callbacks.Callback):
    """A callback that the loops of both editions accept."""

    def __init__(self) -> None:
        super().__init__()
        self._supports_tf_logs = True  # so that Keras 2 needn't fetch each step's logs for it

    def _implements_train_batch_hooks(self) -> bool:
        return True

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks


class _OfKeras2(abc.ABC):  # noqa: B024
    """An abstract class, since Python remembers its answer for each class without keeping that class alive."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return "tf_keras" in _packages(kind)


@functools.cache
def named(package: str) -> Edition:
    if package == DEFAULT.package:
        return DEFAULT
    from safetrain._private.editions.keras_2 import Keras2

    return Keras2()


def of(thing: Any) -> Edition:
    """Return the edition of a Keras object, or of its class. Anything else gets the default."""
    if "tf_keras" in sys.modules and issubclass(thing if isinstance(thing, type) else type(thing), _OfKeras2):
        return named("tf_keras")
    return DEFAULT


def optimizer(optimizer: Any) -> OptimizerView:
    return of(optimizer).view(optimizer)


def among(things: Iterable[Any]) -> Edition:
    """Return the edition of the first of these that has one."""
    return next((of(thing) for thing in things if _has_an_edition(thing)), DEFAULT)


def at_work() -> Edition:
    """Return the edition of the innermost Keras object or function that is running, as when a layer makes its parts."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if packages.is_keras(module):
            return named(module.partition(".")[0])
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and _has_an_edition(owner := frame.f_locals.get("self")):
            return of(owner)
    return DEFAULT


def require_match(parts: Iterable[Any], layers: Iterable[Any]) -> None:
    """Raise TypeError if an optimizer or a callback is of another edition than all the layers that it is to serve."""
    served = {
        of(layer): layer for layer in layers if _has_an_edition(layer) or isinstance(layer, of(layer).keras.Model)
    }
    for part in parts if len(served) == 1 else ():
        [(edition, layer)] = served.items()
        if _has_an_edition(part) and (other := of(part)) is not edition:
            raise TypeError(
                f"This {type(part).__name__} is of {other}, and the {type(layer).__name__} beside it is of {edition}. "
                f"The two don't work together: take both from `{edition.package}`."
            )


def floatx() -> str:
    """Return the dtype that NumPy's floats become. A program sets it in the one Keras that it uses."""
    chosen = (sys.modules[package].backend.floatx() for package in packages.KERAS if package in sys.modules)
    return next((dtype for dtype in chosen if dtype != "float32"), "float32")


def _has_an_edition(thing: Any) -> bool:
    """Tell whether an object is tied to one edition of Keras. Our own layers and callbacks serve either."""
    homes = _packages(type(thing))
    return "safetrain" not in homes and not homes.isdisjoint(packages.KERAS)


def _packages(kind: type) -> set[str]:
    return {str(base.__module__).partition(".")[0] for base in kind.__mro__}
