"""The error for a checkpoint that is another run's, in the terms in which the user has asked for checkpoints."""

import sys
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType

from safetrain.errors import CheckpointError
from safetrain.memory.supervision import Supervision
from safetrain.messages import tell
from safetrain.resume.entries import Difference, in_words

_CHOICES = {"flags": ("--resume anyway", "--resume afresh"), "arguments": ('resume="anyway"', "resume=False")}


def message(path: Path, found: Sequence[Difference], *, can_go_on: bool, given_as: str | None) -> str:
    if given_as is None:
        going_on = "To go on from its weights, call safetrain.load_weights(model, directory) first."
        anew = "To start anew, use another directory."
    else:
        anyway, afresh = _CHOICES[given_as]
        going_on = f"To go on from its weights with these changes, pass {anyway}."
        anew = f"To start anew, pass {afresh}, which moves that run aside, or use another directory."
    lines = (
        [anew, going_on] if given_as is None else [going_on if can_go_on else "Its weights don't fit this model.", anew]
    )
    return "\n".join([f"{path} belongs to another run: {in_words(found)}.", *lines])


def error(text: str) -> CheckpointError:
    """Return the error. If it ends a script under `safetrain run`, only its text is shown."""
    if Supervision.current():
        usual = sys.excepthook

        def show(kind: type[BaseException], raised: BaseException, trace: TracebackType | None) -> None:
            tell(text) if raised.args == (text,) else usual(kind, raised, trace)

        sys.excepthook = show
    return CheckpointError(text)
