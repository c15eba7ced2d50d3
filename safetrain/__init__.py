"""TensorFlow training that finishes: flat memory, faster than `model.fit`, and leaks get a name.

Importing this package changes nothing. TensorFlow loads when a name that needs it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from safetrain.errors import CheckpointError, MemoryLimitError, RetraceError, SafeTrainError, TraceError
from safetrain.version import __version__ as __version__

if TYPE_CHECKING:
    from safetrain.checkpoint import Checkpoint
    from safetrain.data.pipeline import safe_dataset
    from safetrain.data.shards import shards
    from safetrain.data.sparse import safe_sparse_map
    from safetrain.doctor.diagnose import Diagnosis, diagnose
    from safetrain.memory import MemoryGuard, memory_usage
    from safetrain.patching.switch import patch
    from safetrain.runs.cleanup import cleanup, run_scope
    from safetrain.runs.isolated import isolated
    from safetrain.state.loading import load_weights
    from safetrain.state.state_buffer import StateBuffer
    from safetrain.steps.decorator import step
    from safetrain.trainer import SafeTrainer


__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Diagnosis",
    "MemoryGuard",
    "MemoryLimitError",
    "RetraceError",
    "SafeTrainError",
    "SafeTrainer",
    "StateBuffer",
    "TraceError",
    "cleanup",
    "diagnose",
    "isolated",
    "load_weights",
    "memory_usage",
    "patch",
    "run_scope",
    "safe_dataset",
    "safe_sparse_map",
    "shards",
    "step",
]

_HOMES = {
    "SafeTrainer": "safetrain.trainer",
    "safe_dataset": "safetrain.data.pipeline",
    "safe_sparse_map": "safetrain.data.sparse",
    "shards": "safetrain.data.shards",
    "step": "safetrain.steps.decorator",
    "StateBuffer": "safetrain.state.state_buffer",
    "Checkpoint": "safetrain.checkpoint",
    "load_weights": "safetrain.state.loading",
    "MemoryGuard": "safetrain.memory",
    "memory_usage": "safetrain.memory",
    "patch": "safetrain.patching.switch",
    "cleanup": "safetrain.runs.cleanup",
    "run_scope": "safetrain.runs.cleanup",
    "isolated": "safetrain.runs.isolated",
    "diagnose": "safetrain.doctor.diagnose",
    "Diagnosis": "safetrain.doctor.diagnose",
}
_NEED_TENSORFLOW = ("safetrain.trainer", "safetrain.data", "safetrain.steps", "safetrain.checkpoint", "safetrain.state")
_SUBMODULES = ("callbacks", "testing")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        if _HOMES[name].startswith(_NEED_TENSORFLOW):
            importlib.import_module("safetrain.metal").refuse_broken_install()
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES})


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext safetrain`: do what `patch()` does, once the notebook has imported TensorFlow."""
    importlib.import_module("safetrain.patching.notebook").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module("safetrain.patching.notebook").unload()
