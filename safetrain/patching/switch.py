"""`patch`: turns the cures, and the diversion of Keras's methods, on and off."""

import contextlib
import functools
import inspect
import os
import threading
from typing import TYPE_CHECKING, Any, cast

from safetrain import metal, packages
from safetrain.patching import children
from safetrain.patching.curing import Curing
from safetrain.patching.imports import when_imported, when_keras_is_imported
from safetrain.patching.journal import Journal

if TYPE_CHECKING:
    from safetrain.patching.router import Router
    from safetrain.patching.unsaved import UnsavedLoop

_OF_ONE_MODEL = ("model", "train_step", "eval_step")


class Patch:
    """A patch in force. `undo()`, or the end of its `with` block, takes it back.

    It imports nothing itself: each part begins once the program has imported what that part changes.
    """

    def __init__(self, options: dict[str, Any], journal: Journal | None = None, *, by_command: bool = False) -> None:
        # A script that patches for itself keeps the options of the command line around it.
        outer = in_force()
        self._options: dict[str, Any] = {**(outer._options if outer else {}), **options}
        self._journal: Journal = journal or (outer._journal if outer else Journal())
        self._router: Router | None = None
        self._by_command, self._turn = by_command, threading.Lock()
        self._undo = contextlib.ExitStack()
        self.curing: Curing = outer.curing if outer else Curing(self._options.get("memory_limit", "auto"))
        if outer is None:
            self.curing.start()
        self._undo.callback(lambda: None if _in_force else self.curing.stop())
        self._undo.callback(when_keras_is_imported(self._divert_keras))
        self._outer = outer if outer and outer._options == self._options else None
        self._pid, self._unsaved = os.getpid(), cast("UnsavedLoop | None", None)
        if self._options.get("checkpoint_dir") is not None and self._outer is None:
            self._undo.callback(when_imported("tensorflow", self._watch_for_unsaved_loops))
            self._undo.enter_context(children.warned())
        _in_force.append(self)
        self._undo.callback(_in_force.remove, self)

    def undo(self) -> None:
        self._undo.close()
        if self._router:
            self._router.close()
            self._router = None

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def _divert_keras(self) -> None:
        from safetrain.loop import own_methods

        def divert(package: str) -> None:
            self._undo.enter_context(own_methods.by_default(self._route, package))

        for package in packages.KERAS:
            self._undo.callback(when_imported(package, functools.partial(divert, package)))

    def router(self) -> "Router":
        """Return the router, which is made only now, since TensorFlow may have been half imported when Keras was."""
        if self._outer in _in_force:
            return self._outer.router()
        with self._turn:
            if self._router is None:
                from safetrain.patching.router import Router

                self._router = Router(self._options, self._journal, self._note_a_step, by_command=self._by_command)
        return self._router

    def _route(self, model: Any, name: str) -> Any:
        return self.router().route(model, name, is_forked=os.getpid() != self._pid)

    def _watch_for_unsaved_loops(self) -> None:
        from safetrain.patching.unsaved import UnsavedLoop

        self._unsaved = UnsavedLoop()
        self._undo.enter_context(self._unsaved.watching())

    def _note_a_step(self) -> None:
        if self._unsaved:
            self._unsaved.note_a_step()


_in_force: list[Patch] = []


def in_force() -> Patch | None:
    return _in_force[-1] if _in_force else None


def patch(**trainer_options: Any) -> Patch:
    """Cure TensorFlow's leaks, and send Keras's `fit`, `evaluate`, `predict` and `*_on_batch` to safetrain from now on.

    Each model gets one `SafeTrainer` with these options, which dies with it. A call that safetrain can't serve goes to
    Keras's own loop, and a line says so. With `checkpoint_dir`, the process's fits are saved and resumed.
    """
    metal.refuse_broken_install()
    import keras

    from safetrain.trainer import SafeTrainer

    known = [name for name in inspect.signature(SafeTrainer).parameters if name not in _OF_ONE_MODEL]
    if unknown := sorted(set(trainer_options) - set(known)):
        raise TypeError(f"`patch` has no option `{unknown[0]}`. It takes those of SafeTrainer: {', '.join(known)}.")
    if trainer_options and keras.backend.backend() == "tensorflow":
        SafeTrainer(train_step=lambda: None, **trainer_options)  # so that a bad value fails here
    return Patch(trainer_options)
