"""The private names for the generators behind the global seeds. Nothing here imports the libraries that hold them."""

import random
import sys
from typing import Any

from safetrain import packages

_CONTEXT, _KERAS_2 = "tensorflow.python.eager.context", f"{packages.KERAS_2}.src.backend"


def tensorflow_seed() -> int | None:
    return getattr(sys.modules[_CONTEXT].context(), "_seed", None) if _CONTEXT in sys.modules else None


def is_deterministic() -> bool:
    return bool(sys.modules["tensorflow.python.framework.config"].is_op_determinism_enabled())


def of_eager_ops() -> random.Random | None:
    """Return the generator from which eager `tf.random` calls get their seeds, if a global seed is set."""
    return None if tensorflow_seed() is None else sys.modules[_CONTEXT].context()._rng


def of_keras_2() -> Any:
    """Return what holds, as its `generator`, the one that seeds Keras 2's layers; or None if that isn't loaded."""
    return sys.modules[_KERAS_2]._SEED_GENERATOR if _KERAS_2 in sys.modules else None
