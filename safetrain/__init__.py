"""TensorFlow training that finishes: flat memory, faster than `model.fit`, and leaks get a name.

Importing this package changes nothing. TensorFlow loads when a name that needs it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from safetrain.errors import CheckpointError, MemoryLimitError, RetraceError, SafeTrainError, TraceError

if TYPE_CHECKING:
    from safetrain.trainer import SafeTrainer

__version__ = "0.1.0.dev0"

__all__ = [
    "CheckpointError",
    "MemoryLimitError",
    "RetraceError",
    "SafeTrainError",
    "SafeTrainer",
    "TraceError",
]

_HOMES = {
    "SafeTrainer": "safetrain.trainer",
}
_SUBMODULES = ("callbacks", "testing")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES})
