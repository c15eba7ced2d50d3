"""A lock on a checkpoint directory, which the system releases when its process dies."""

import contextlib
import errno
import os
import sys
import weakref
from pathlib import Path
from typing import ClassVar

from safetrain.errors import CheckpointError

_BUSY = (errno.EAGAIN, errno.EACCES, errno.EDEADLK)


class DirectoryLock:
    """A lock on a checkpoint directory, held until `release()`, or until nothing refers to it."""

    _held: ClassVar["weakref.WeakValueDictionary[Path, DirectoryLock]"] = weakref.WeakValueDictionary()

    @classmethod
    def acquire(cls, directory: Path, *, shared_here: bool) -> "DirectoryLock":
        """Lock a directory, or raise CheckpointError if another run holds it.

        Args:
            shared_here: Whether to share the lock with other holders in this process that also pass this.
        """
        path = directory.resolve() / "safetrain.lock"
        if (held := cls._held.get(path)) is None or not held._close.alive:
            held = cls._held[path] = cls(path, shared_here)
        elif not (shared_here and held._shared_here):
            raise _busy(directory)
        return held

    def __init__(self, path: Path, shared_here: bool) -> None:
        self._shared_here = shared_here
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise CheckpointError(
                f"{path.parent} can't be locked: {error.strerror}. Mend the directory, or choose another."
            ) from error
        self._close = weakref.finalize(self, _let_go, descriptor, os.getpid())
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno in _BUSY:  # any other error is a file system without locks, as on some clusters
                self._close()
                raise _busy(path.parent) from None

    def release(self) -> None:
        self._close()


def _busy(directory: Path) -> CheckpointError:
    return CheckpointError(
        f"Another run is writing checkpoints to {directory}. Wait for it to end, or give each run its own directory."
    )


def _let_go(descriptor: int, owner: int) -> None:
    if owner == os.getpid():  # a child that is being started may hold a copy of the descriptor
        with contextlib.suppress(OSError):
            _unlock(descriptor)
    os.close(descriptor)


if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    def _unlock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # copying the file would drop a `lockf`

    def _unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def _release_in_child() -> None:
        """Keep a forked data worker, which may outlive a killed trainer, from holding its lock."""
        for lock in list(DirectoryLock._held.values()):
            lock.release()

    os.register_at_fork(after_in_child=_release_in_child)
