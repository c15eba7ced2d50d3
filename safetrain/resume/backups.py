"""The warning that Keras's BackupAndRestore can cost a run its best model."""

import math
from collections.abc import Sequence
from typing import Any

from safetrain._private.editions import kinds
from safetrain.messages import warn
from safetrain.resume.series import CheckpointOptions


def warn_if_best_is_at_risk(callbacks: Sequence[Any], options: CheckpointOptions) -> None:
    """Warn if BackupAndRestore, which restores no callback's state, could cost ModelCheckpoint its best model."""
    if (options.directory and options.resume) or not any(
        isinstance(each, kinds.callback("BackupAndRestore")) for each in callbacks
    ):
        return
    for saver in callbacks:
        if isinstance(saver, kinds.callback("ModelCheckpoint")) and saver.save_best_only:
            knows_a_best = saver.best is not None and math.isfinite(saver.best)  # from `initial_value_threshold`
            if not knows_a_best and "{" not in str(saver.filepath):  # with a field in its name, no file is replaced
                warn(
                    f"BackupAndRestore doesn't keep ModelCheckpoint's best `{saver.monitor}`. So after a restart, the "
                    f"first epoch replaces {saver.filepath}, even with a worse model. In place of BackupAndRestore, "
                    "pass `checkpoint_dir` to SafeTrainer, which keeps it."
                )
