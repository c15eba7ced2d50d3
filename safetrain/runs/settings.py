"""The global settings and seeds of a program, which an isolated call takes with it."""

import dataclasses
import importlib
import operator
import random
import sys
import threading
from typing import Any

import numpy as np

from safetrain import packages
from safetrain._private import seeds

# Each has a getter of this name, and a setter with "set_" before it.
_OF_KERAS = ("backend.floatx", "backend.epsilon", "backend.image_data_format")
_OF_TENSORFLOW = {
    "config.experimental.tensor_float_32_execution_enabled": "config.experimental.enable_tensor_float_32_execution",
    "config.functions_run_eagerly": "config.run_functions_eagerly",
}
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a function would find in this process, for another to adopt."""

    calls: list[tuple[str, str, tuple[Any, ...]]]
    """The package, the name and the arguments of each function that sets something."""
    generators: dict[str, Any]
    """The states of the global random generators."""

    @classmethod
    def take(cls) -> "Settings":
        """Return the present ones. The call gets the generators' streams, and this process goes on in new ones."""
        calls: list[tuple[str, str, tuple[Any, ...]]] = []
        for package in filter(sys.modules.__contains__, packages.KERAS):
            for getter in _OF_KERAS:
                calls.append((package, getter.replace(".", ".set_"), (_function(package, getter)(),)))
            policy = _function(package, "mixed_precision.global_policy")().name
            if policy != _function(package, "backend.floatx")():  # or else it is to follow a later `set_floatx`
                calls.append((package, "mixed_precision.set_global_policy", (policy,)))
        if "tensorflow" in sys.modules:
            calls += [("tensorflow", set_, (_function("tensorflow", get)(),)) for get, set_ in _OF_TENSORFLOW.items()]
            calls += [("tensorflow", "config.experimental.enable_op_determinism", ())] * seeds.is_deterministic()
            calls += [("tensorflow", "random.set_seed", (seeds.tensorflow_seed(),))]
        with _lock:
            states: dict[str, Any] = {"numpy": np.random.get_state(legacy=False)}
            np.random.seed(np.random.randint(2**32, size=4, dtype=np.uint32))
            for name, generator in _generators().items():
                states[name] = generator.getstate()
                generator.seed(generator.getrandbits(128))
        return cls(calls, states)

    def adopt(self) -> None:
        for package, name, arguments in self.calls:
            _function(package, name)(*arguments)
        if "keras 2" in self.generators:
            seeds.of_keras_2().generator = random.Random()
        np.random.set_state(self.generators["numpy"])
        for name, generator in _generators().items():
            if name in self.generators:
                generator.setstate(self.generators[name])


def _function(package: str, name: str) -> Any:
    return operator.attrgetter(name)(importlib.import_module(package))


def _generators() -> dict[str, Any]:
    found = {
        "python": random,
        "eager ops": seeds.of_eager_ops(),
        "keras 2": getattr(seeds.of_keras_2(), "generator", None),
    }
    return {name: generator for name, generator in found.items() if generator is not None}
