"""`%load_ext safetrain`. It waits for Keras, so that a later cell can still choose the back end."""

import contextlib
from typing import Any

from safetrain import metal
from safetrain.patching.switch import Patch

_undo = contextlib.ExitStack()


def load(shell: Any) -> None:
    """Put a patch in force. A kernel may never end, so the cures have their say after each cell."""
    metal.refuse_broken_install()
    patch = _undo.enter_context(Patch({}))

    def after_a_cell(_: object) -> None:
        patch.curing.tell_what_is_new()

    if events := getattr(shell, "events", None):
        events.register("post_run_cell", after_a_cell)
        _undo.callback(events.unregister, "post_run_cell", after_a_cell)


def unload() -> None:
    _undo.close()
