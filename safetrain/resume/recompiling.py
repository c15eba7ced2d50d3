"""A model that a callback freezes, unfreezes or compiles again in mid-fit, and how a resumed run gets the same."""

import functools
import inspect
from typing import Any

from safetrain import packages
from safetrain._private import editions, models
from safetrain._private.editions import kinds
from safetrain.data import nests
from safetrain.introspection.reach import Reach
from safetrain.resume.python_state import runs_users_code
from safetrain.resume.run import Run
from safetrain.state.archive import check_storable


class Recompiling:
    """The `trainable` flags and the arguments of `compile`, as they were after `on_train_begin`."""

    def __init__(self, run: Run, *, is_saved: bool) -> None:
        self._model = run.runner.model
        self._edition = editions.of(self._model)
        self._callbacks = list(filter(runs_users_code, run.callbacks.callbacks))
        self._run = run
        self._flags: dict[str, bool] = {}
        self._has_changed = False
        self.flags()
        self._arguments = models.compile_arguments(self._model)
        self._described = self._edition.compilation(self._model)
        self._description: dict[str, Any] | None = None
        if is_saved:  # now, before a callback has changed what it holds
            _ = self._known

    def flags(self) -> dict[str, bool] | None:
        """Return each layer's and each weight's flag, or None if none has ever changed."""
        now = {place: part.trainable for place, part in self._parts().items()} if self._callbacks else {}
        self._has_changed |= any(self._flags.setdefault(place, flag) != flag for place, flag in now.items())
        return now if self._has_changed else None

    def set_flags(self, flags: dict[str, bool] | None) -> None:
        parts = self._parts() if flags else {}
        for place, flag in (flags or {}).items():  # a layer comes before all that its flag overrides
            self._has_changed = True
            if place in parts and parts[place].trainable != flag:
                parts[place].trainable = flag

    def compilation(self) -> dict[str, Any] | None:
        """Describe the last `compile`, if a callback has called it. Raise ValueError if it couldn't be repeated."""
        if (latest := self._edition.compilation(self._model)) is not self._described:
            try:
                arguments = models.compile_arguments(self._model)
                description = {name: self._describe(name, value) for name, value in arguments.items()}
                check_storable(description)
                self._make_arguments(description)
            except Exception as error:
                raise ValueError(
                    f"a callback compiles the model with something that can't be saved ({error!s:.120})"
                ) from error
            self._described, self._description = latest, description
        return self._description

    def compile(self, description: dict[str, Any] | None) -> None:
        if description:
            with self._model.distribute_strategy.scope():
                self._edition.keras.Model.compile(self._model, **self._make_arguments(description))

    def _describe(self, name: str, value: Any) -> dict[str, Any]:
        if name in self._arguments and value is self._arguments[name]:
            return {"as at first": True}
        if key := next((key for key, known in self._known.items() if known is value), None):
            return {"known": key}
        return {"config": self._edition.keras.saving.serialize_keras_object(value)}

    def _make_arguments(self, description: dict[str, Any]) -> dict[str, Any]:
        named = [
            each if inspect.isroutine(each) or inspect.isclass(each) else type(each) for each in self._known.values()
        ]
        custom = {each.__name__: each for each in named if not packages.is_keras(each.__module__)}

        def make(name: str, how: dict[str, Any]) -> Any:
            if "config" in how:
                return self._edition.keras.saving.deserialize_keras_object(how["config"], custom_objects=custom)
            return self._known[how["known"]] if "known" in how else self._arguments[name]

        return {name: make(name, how) for name, how in description.items()}

    @functools.cached_property
    def _known(self) -> dict[str, Any]:
        """The optimizers, losses, metrics, functions and classes that a resumed run will have too."""
        if self._model is None or not self._callbacks:
            return {}
        known = {f"argument {number}": leaf for number, leaf in enumerate(nests.flatten(self._arguments)[0])}
        layers = set(map(id, self._parts().values()))
        for callback in self._callbacks:
            slots = Reach(callback, layers, into_code=True).slots
            known |= {f"{type(callback).__name__} {path}": slot.value for path, slot in slots.items()}
        wanted = (kinds.Optimizer, kinds.Loss, kinds.Metric, type)
        return {key: each for key, each in known.items() if isinstance(each, wanted) or inspect.isfunction(each)}

    def _parts(self) -> dict[str, Any]:
        """Return the layers and their weights, by their places."""
        parts, seen = {}, set()
        pending = [(str(number), top) for number, top in enumerate(self._run.runners.tracked().layers.values())]
        for place, layer in pending:
            if id(layer) not in seen:
                seen.add(id(layer))
                parts[place] = layer
                parts |= {f"{place}:{number}": weight for number, weight in enumerate(models.own_weights(layer))}
                pending += [(f"{place}.{number}", each) for number, each in enumerate(models.direct_sublayers(layer))]
        return parts
