"""Whether a fit can begin within its memory limit."""

from typing import Any

import tensorflow as tf

from safetrain._private import editions
from safetrain.memory import MemoryGuard
from safetrain.steps.runner import Runner
from safetrain.variables import nbytes

_WORTH_ESTIMATING = 16 << 20


def require_room(guard: MemoryGuard, batch_bytes: int, model: Any, runner: Runner) -> None:
    """Refuse a fit whose batches and optimizer state can't fit. It counts only what is certain to be allocated."""
    is_counted, optimizers = getattr(model, "built", False) and not runner.device.is_gpu, runner.optimizers()
    weights = sum(map(nbytes, getattr(model, "trainable_weights", ()))) if is_counted else 0
    unbuilt = [view for view in map(editions.optimizer, optimizers) if not view.is_built]
    slots = (
        weights * _slots_a_weight(unbuilt[0])
        if weights > _WORTH_ESTIMATING and len(optimizers) == len(unbuilt) == 1
        else 0
    )
    what = (
        "the batches and the optimizer's state"
        if slots
        else "the batches (a smaller `batch_size` or `shuffle` buffer needs less)"
    )
    guard.require(batch_bytes + slots, what)


def _slots_a_weight(optimizer: editions.OptimizerView) -> int:
    weight = tf.Variable(tf.zeros((3, 5)), name="weight")
    try:
        twin = optimizer.unbuilt_twin()
        twin.build([weight])
    except Exception:  # a user's optimizer need not survive `get_config`, and an estimate is no reason to stop
        return 0
    return sum(slot.shape == weight.shape for slot in twin.variables())
