"""Notices which files a fit's callbacks write, and read. The functions are wrapped only while such a fit lasts."""

import builtins
import contextlib
import functools
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import h5py
import tensorflow as tf

from safetrain import costs
from safetrain._private import scopes
from safetrain._private.editions import Edition, kinds
from safetrain._private.intercepts import intercepted
from safetrain.introspection.libraries import is_followed
from safetrain.resume.reads import ReadFiles
from safetrain.state.whole_models import save_whole


class Listener(Protocol):
    """What is told of a thread's writes."""

    def opened(self, path: str, *, appends: bool, handle: Any = None) -> None:
        """Note a file that has just been opened for writing."""

    def may_update(self, path: str, handle: Any) -> None:
        """Note a file that has been opened for both reading and writing."""

    def saving_a_model(self) -> None:
        """Note that the model's weights may be about to go into a file."""

    def saved_under(self, prefix: str) -> None:
        """Note that TensorFlow has written a folder, or some files that begin alike."""


_thread = threading.local()


@contextlib.contextmanager
def listening(listener: Listener, reads: ReadFiles | None, edition: Edition) -> Iterator[None]:
    """Tell `listener` of what the hooks in this thread write, and `reads` of what they read, during the block."""
    before = getattr(_thread, "listener", None), getattr(_thread, "reads", None)
    _thread.listener, _thread.reads = listener, reads
    try:
        with scopes.patched(listening, _wrap_files), saving_models_whole(edition):
            yield
    finally:
        _thread.listener, _thread.reads = before


def saving_models_whole(edition: Edition) -> contextlib.AbstractContextManager[None]:
    """Return a scope in which a failed or killed save of a model leaves its earlier file whole."""
    return scopes.patched(edition, functools.partial(_wrap_model, edition))


def _wrap_files() -> Callable[[], None]:
    # A partial, unlike a function, doesn't become a method if a class keeps it.
    opening = functools.update_wrapper(functools.partial(_open, io.open), io.open)
    undo = contextlib.ExitStack()
    undo.enter_context(intercepted("NumPy opens a text file", _open_for_numpy))
    put_back = _replace(
        [(module, "open", opening) for module in (builtins, io) if module.open is io.open],
        [(os, name, functools.partial(_rename, getattr(os, name))) for name in ("replace", "rename")],
        [(h5py.File, "__init__", _wrapped(h5py.File.__init__, _open_hdf5))],
        [(tf.saved_model, "save", _wrapped(tf.saved_model.save, _save))],
        [(kind, name, _wrapped(getattr(kind, name), _save)) for kind, name in _CHECKPOINT_WRITERS],
    )
    undo.callback(put_back)
    return undo.close


def _wrap_model(edition: Edition) -> Callable[[], None]:
    model = edition.keras.Model
    whole = {name: _wrapped(vars(model)[name], save_whole) for name in ("save", "save_weights")}
    return _replace([(model, name, _wrapped(each, _save)) for name, each in {**whole, "export": model.export}.items()])


_CHECKPOINT_WRITERS = (
    (tf.train.Checkpoint, "save"),
    (tf.train.Checkpoint, "write"),
    (tf.train.CheckpointManager, "save"),
)


def _replace(*groups: list[tuple[Any, str, Any]]) -> Callable[[], None]:
    replaced = [(owner, name, getattr(owner, name), new) for group in groups for owner, name, new in group]
    for owner, name, _, new in replaced:
        setattr(owner, name, new)

    def undo() -> None:
        for owner, name, old, new in replaced:
            if getattr(owner, name) is new:  # or else another library has wrapped it since
                setattr(owner, name, old)

    return undo


def _wrapped(function: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *args, **kwargs: around(function, *args, **kwargs))


def _open(function: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    handle = function(file, mode, *args, **kwargs)
    if "r" in mode:
        _note_a_read(file)
        if "+" in mode and (listener := _listener_for(file)):
            listener.may_update(os.fsdecode(file), handle)
    elif listener := _listener_for(file):
        listener.opened(os.fsdecode(file), appends="a" in mode, handle=handle)
    return handle


def _open_for_numpy(function: Callable[..., Any], /, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    """Notice `np.loadtxt` and its kin, which keep the `open` that they first found."""
    if "r" in mode:
        _note_a_read(path)
    return function(path, mode, *args, **kwargs)


def _rename(function: Callable[..., Any], /, src: Any, dst: Any, **kwargs: Any) -> None:
    function(src, dst, **kwargs)
    if listener := _listener_for(dst):
        listener.saved_under(os.fsdecode(dst))


def _open_hdf5(
    function: Callable[..., Any], /, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> None:
    function(file, name, mode, *args, **kwargs)
    if mode == "r":
        _note_a_read(name)
    elif listener := _listener_for(name):
        listener.opened(os.fsdecode(name), appends=False)


def _note_a_read(path: Any) -> None:
    if (reads := getattr(_thread, "reads", None)) and reads.is_steering(sys._getframe()) and _listener_for(path):
        with costs.part("saving"):  # in which its own reading goes unnoticed
            reads.note(os.fsdecode(path))


def _save(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    paths = [each for each in (*args, *kwargs.values()) if isinstance(each, (str, os.PathLike))][:1]
    if (listener := _listener_for(paths[0]) if paths else _listener()) is None:
        return function(*args, **kwargs)
    listener.saving_a_model()
    result = function(*args, **kwargs)
    for path in [result] if isinstance(result, str) else paths:
        listener.saved_under(os.fsdecode(path))
    return result


def _listener() -> Listener | None:
    return getattr(_thread, "listener", None) if costs.is_in("callbacks") and not costs.is_in("saving") else None


def _listener_for(path: Any) -> Listener | None:
    """Return the listener, if a callback has named this path itself. A tracker's own files aren't the run's."""
    if not isinstance(path, (str, bytes, os.PathLike)) or (listener := _listener()) is None:
        return None
    frame: FrameType | None = sys._getframe()
    named = [os.fsdecode(path)]
    while frame and not (is_followed(frame) or isinstance(frame.f_locals.get("self"), kinds.Callback)):
        if frame.f_globals is not globals():
            given = [each for each in frame.f_locals.values() if isinstance(each, (str, os.PathLike, tuple, dict))]
            named = list(_paths_in(given[:8]))
        frame = frame.f_back
    return listener if any(each and os.fsdecode(path).startswith(each) for each in named) else None


def _paths_in(value: Any, depth: int = 3) -> Iterator[str]:
    """Yield what may be paths among a library's variables, which `tf.nest` may fail to sort."""
    if isinstance(value, (str, bytes, os.PathLike)):
        yield os.fsdecode(value)
    elif depth and isinstance(value, (list, tuple, dict)):
        for each in list(value.values() if isinstance(value, dict) else value):
            yield from _paths_in(each, depth - 1)
