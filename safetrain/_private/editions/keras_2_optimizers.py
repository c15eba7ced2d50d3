"""Keras 2's two generations of optimizers, in the form of Keras 3's.

Neither lists all its state, both know their weights only by keys, and the names of their variables depend on the scope
that built them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from safetrain._private import graphs
from safetrain._private.access import needed
from safetrain._private.editions.behaviour import SETTING
from safetrain._private.editions.keras_3 import OptimizerView, shell_of

Named = Iterator[tuple[str, Any]]


def view(optimizer: Any) -> OptimizerView:
    return (_Legacy if isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer) else _Newer)(optimizer)


class _Newer(OptimizerView):
    """An optimizer of `tf_keras.optimizers`."""

    @property
    def is_built(self) -> bool:
        return bool(self._keys())

    def variables(self) -> list[Any]:
        return [variable for _, variable in self._named()]

    def names(self) -> list[str]:
        return [f"{type(self.inner).__name__.lower()}/{name}" for name, _ in self._named()]

    @needed
    def optimized(self, weights: Sequence[Any]) -> list[Any]:
        by_key = {getattr(weight, "_unique_id", None): weight for weight in weights}
        return [by_key.get(key) for key in self._keys()]

    def build(self, weights: Sequence[Any]) -> None:
        self.inner.build(list(weights))

    def unbuilt_twin(self) -> OptimizerView:
        return _Newer(type(self.inner).from_config(shell_of(self.inner, _learning_rate=1.0).get_config()))

    @needed
    def _named(self) -> list[tuple[str, Any]]:
        with graphs.eagerly():  # the older generation makes its counter and its settings when they are first read
            found = [("iteration", self.inner.iterations), *self._settings(), *self._scale(), *self._slots()]
        names: dict[int, tuple[str, Any]] = {}
        for name, variable in found:
            if isinstance(variable, tf.Variable):
                names.setdefault(id(variable), (name, variable))
        return list(names.values())

    def _keys(self) -> list[str]:
        return list(getattr(self.inner, "_index_dict", ()))

    def _settings(self) -> Named:
        yield "learning_rate", self.inner.learning_rate

    def _scale(self) -> Named:
        scale = getattr(self.optimizer, "_loss_scale", None)
        yield from ((SETTING + name, getattr(scale, name, None)) for name in ("_current_loss_scale", "_counter"))

    def _slots(self) -> Named:
        """Yield each slot variable, named after the attribute that holds it, if any does."""
        for name, held in sorted(vars(self.inner).items()):
            if name not in ("_variables", "_weights") and not name.startswith("_self_"):
                yield from ((f"slot{name}", each) for each in (held if isinstance(held, list) else [held]))
        yield from (("slot", variable) for variable in self.inner.variables())


class _Legacy(_Newer):
    """An optimizer of `tf_keras.optimizers.legacy`. It makes the slots of each weight when it first meets that."""

    @needed
    def learning_rate(self) -> float:
        return float(self.inner._decayed_lr(tf.float32))

    def settings_in_variables(self) -> dict[str, float]:
        named = zip(self.names(), self.variables(), strict=True)
        return {name.partition(SETTING)[2]: float(variable) for name, variable in named if SETTING in name}

    @needed
    def build(self, weights: Sequence[Any]) -> None:
        self.inner._create_all_weights(list(weights))

    @needed
    def unbuilt_twin(self) -> OptimizerView:
        shell = shell_of(self.inner, _hyper={**self.inner._hyper, "learning_rate": 1.0})
        return _Legacy(type(self.inner).from_config(shell.get_config()))

    def finalize(self, weights: Sequence[Any]) -> None:
        pass

    @needed
    def _keys(self) -> list[str]:
        return list(self.inner._slots)

    def _settings(self) -> Named:
        self.inner._create_hypers()
        for name, value in sorted(self.inner._hyper.items()):
            yield name if name == "learning_rate" else SETTING + name, value

    def _slots(self) -> Named:
        yield from ((f"slot_{name}", slot) for slots in self.inner._slots.values() for name, slot in slots.items())
        yield from super()._slots()
