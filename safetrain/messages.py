"""How safetrain speaks to the user: a line on stderr, or a warning at the user's own line."""

import contextlib
import sys
import warnings

from safetrain import packages
from safetrain.errors import SafeTrainWarning

# Frames of these lie between the user's call and a warning.
_IN_BETWEEN = ("safetrain", *packages.KERAS, "keras_hub", "tensorflow", "mlflow", "contextlib", "functools")


def tell(message: str) -> None:
    with contextlib.suppress(OSError):  # a closed stderr is no reason to give up a job
        print(f"safetrain: {message}", file=sys.stderr, flush=True)


def warn(message: str, category: type[Warning] = SafeTrainWarning) -> None:
    """Warn at the innermost line that is the user's, however deep in safetrain the cause was found."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _IN_BETWEEN:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
