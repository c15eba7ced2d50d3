"""`%load_ext safetrain`. It waits for Keras, so that a later cell can still choose the back end."""

import contextlib

from safetrain.patching.imports import when_keras_is_imported
from safetrain.patching.switch import patch

_undo = contextlib.ExitStack()


def load() -> None:
    def begin() -> None:
        _undo.enter_context(patch())

    _undo.callback(when_keras_is_imported(begin))


def unload() -> None:
    _undo.close()
