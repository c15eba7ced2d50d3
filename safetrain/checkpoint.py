"""`Checkpoint`, for a loop that stays the user's."""

import builtins
import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetrain import arguments
from safetrain._private import editions
from safetrain.errors import CheckpointError
from safetrain.loop.rounds import Rounds
from safetrain.memory import MemoryGuard, report_progress
from safetrain.messages import tell, warn
from safetrain.patching import switch
from safetrain.patching.unsaved import UnsavedLoop
from safetrain.resume.ledger import Ledger, is_covered
from safetrain.resume.own_loop import LoopState
from safetrain.resume.series import checkpoint_options
from safetrain.state import checkpoints
from safetrain.state.archive import Archive
from safetrain.state.disk import writable_directory
from safetrain.state.locks import DirectoryLock
from safetrain.state.store import LOOP, Store, series_in
from safetrain.state.tracked import Tracked, check_track


class Checkpoint:
    """A saver and restorer of the state of a loop that stays yours.

        for epoch in Checkpoint("run", track=[model, optimizer, losses]).range(epochs):
            ...

    Args:
        directory: Where to save. Without one, that of `safetrain run --checkpoint-dir` or of `patch`.
        track: Models, layers, optimizers, metrics, variables, random generators, objects with `get_state()` and
            `set_state(state)`, and lists, dicts and deques of plain values, which are refilled in place.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None, track: Any = ()) -> None:
        if isinstance(directory, (list, tuple, dict)):
            raise TypeError("The first argument is the directory. Pass the objects as Checkpoint(track=[...]).")
        self._track = check_track(track)
        if not self._track:
            raise ValueError("`track` is empty, so there is nothing to save. Pass [model, optimizer], for example.")
        checkpoints.check_objects(self._track)
        self._state, UnsavedLoop.is_looked_after = LoopState(self._track), True
        router = patch.router() if (patch := switch.in_force()) else None
        self._memory_limit = router.options.get("memory_limit", "auto") if router else "auto"
        self._ledger = router.ledger if router else None
        path = None if directory is None else writable_directory("directory", directory)
        self._is_the_patchs = self._ledger is not None and path in (None, self._ledger.options.directory)
        if path and not self._is_the_patchs:
            self._ledger = Ledger(dataclasses.replace(checkpoint_options(path), given_as=None))
        if self._ledger is None:
            tell("this loop isn't saved. Pass Checkpoint a directory, or use `safetrain run --checkpoint-dir`.")
        self._store = (
            Store(self._ledger.options.directory, LOOP) if self._ledger and self._ledger.options.directory else None
        )
        self._lock: DirectoryLock | None = None
        self._is_checked = False

    def range(self, stop: int) -> Iterator[int]:
        """Count the rounds up to `stop`, from where the last run stopped.

        It saves between rounds and after the last, and answers signals and the memory limit there. A fit inside a
        round isn't saved on its own.

        Raises:
            CheckpointError: If the checkpoint is another run's, or a variable that isn't tracked has changed.
            MemoryLimitError: At the memory limit, after saving.
        """
        stop = arguments.count("stop", stop, least=0)
        if self._ledger is None or (self._is_the_patchs and is_covered()):  # the loop around this one is saved
            return iter(builtins.range(stop))
        self._lock = None
        return iter(Rounds(self._state, self._ledger, MemoryGuard(self._memory_limit), stop))

    def save(self, step: int) -> Path | None:
        """Write a checkpoint, from which `restore()` will return `step`. The first call locks the directory."""
        step = arguments.count("step", step.numpy() if hasattr(step, "numpy") else step, least=0)
        if self._store is None:
            return None
        with self._locked(self._store):
            if not self._is_checked:
                self._own_latest(self._store, needed=False)
            path = self._state.save(self._store, {"step": step})
        report_progress(f"{self._store.directory}: step {step}")
        return path

    def restore(self) -> int:
        """Put the newest checkpoint's state back, and return its step; or return 0 if there is none."""
        if self._store is None:
            return 0
        self._state.layer_seeds()
        if (saved := self._own_latest(self._store, needed=True)) is None:
            if series_in(directory := self._store.directory) and not self._is_the_patchs:
                warn(
                    f"{directory} holds the checkpoints of a `fit` and none of a loop, so nothing is restored. To get "
                    f"the fit's weights, call safetrain.load_weights(model, {str(directory)!r}). Give a loop its own "
                    "directory."
                )
            return 0
        checkpoints.load(saved, self._tracked(saved))
        self._state.restore_randomness(saved)
        return saved.state["step"]

    def _locked(self, store: Store) -> contextlib.AbstractContextManager[None]:
        if self._ledger and self._is_the_patchs:  # whose fits need the lock too
            return self._ledger.locked()
        self._lock = self._lock or DirectoryLock.acquire(store.directory, shared_here=True)
        return contextlib.nullcontext()

    def _tracked(self, saved: Archive) -> Tracked:
        if saved.format > 1:
            return self._state.tracked()
        return LoopState({name: editions.of(item).as_in_format_1(item) for name, item in self._track.items()}).tracked()

    def _own_latest(self, store: Store, *, needed: bool) -> Archive | None:
        if saved := store.latest(needed=needed):
            self._state.build(saved)
            if fault := checkpoints.mismatch(saved, self._tracked(saved)):
                raise CheckpointError(
                    f"{saved.path} doesn't fit what is tracked: {fault}. Build each model first, by calling it on a "
                    "batch; if the checkpoint is another run's, use another directory."
                )
        self._is_checked = True
        return saved
