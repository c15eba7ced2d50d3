"""The child's side of an isolated call: receive the call, make it, and send back its result or its error."""

import atexit
import contextlib
import dataclasses
import faulthandler
import io
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from safetrain.memory.tree import ProcessTree
from safetrain.runs.errors import TransferError
from safetrain.runs.payload import Payload, pack, unpack
from safetrain.runs.settings import Settings

RESULT_ADVICE = (
    "Return plain data instead: numbers, arrays, or `trainer.snapshot()` to restore into a model built by the caller."
)


@dataclasses.dataclass(frozen=True)
class ProcessContext:
    """The parent's directory, environment, paths and settings, which a fork of an older server doesn't inherit."""

    directory: str
    environment: dict[str, str]
    path: list[str]
    argv: list[str]
    scratch: str  # the parent's temporary folder for this call
    settings: Settings

    def adopt(self) -> None:
        os.chdir(self.directory)
        os.environ.clear()
        os.environ.update(self.environment)
        sys.path[:], sys.argv[:] = self.path, self.argv
        self.settings.adopt()


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a call ended. It is sent apart from the payload, which the parent may fail to unpack."""

    kind: Literal["returned", "raised"]
    traceback: str = ""


def serve(channel: socket.socket) -> None:
    """Make the one call that comes through `channel`."""
    # Registered first, so it runs last: the user's exit handlers run, and TensorFlow's slow teardown doesn't.
    atexit.register(_exit_at_once)
    _prepare_process()
    channel.set_inheritable(False)
    stream = channel.makefile("rwb")
    try:
        context = pickle.load(stream)
        call = Payload.read(stream)
    except (EOFError, OSError):  # the parent has gone
        return
    received = threading.Event()
    threading.Thread(target=_end_with_parent, args=(channel, context.scratch, received), daemon=True).start()
    context.adopt()
    outcome, payload = _make(call)
    _flush()
    pickle.dump(outcome, stream)
    payload.write(stream)
    received.wait()  # on Windows, exiting resets the socket, which discards what the parent has yet to read


def _prepare_process() -> None:
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(descriptor, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        for descriptor in (1, 2)
    )
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    with contextlib.suppress(OSError):  # if Linux must kill something, let it be this call and not the sweep
        Path("/proc/self/oom_score_adj").write_text("1000")


def _make(call: Payload) -> tuple[Outcome, Payload]:
    classes: list[type] = []
    try:
        try:
            (function, args, kwargs), classes = unpack(call)
        except Exception as error:
            raise TransferError(f"The call can't be rebuilt in a new process: {describe(error)}") from error
        result = function(*args, **kwargs)
        try:
            return Outcome("returned"), pack(result, classes)[0]
        except Exception as error:
            kind = type(result).__name__
            raise TransferError(f"The result, a {kind}, can't be sent: {describe(error)} {RESULT_ADVICE}") from error
    except BaseException as error:
        return Outcome("raised", traceback.format_exc()), _pack_error(error, classes)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}."


def _pack_error(error: BaseException, classes: Sequence[type]) -> Payload:
    """Pack an error so that it keeps its type, even if its constructor or its attributes defeat pickle."""
    with contextlib.suppress(Exception):
        payload, _ = pack(error, classes)
        if str(unpack(payload, classes)[0]) == str(error):
            return payload
    with contextlib.suppress(Exception):
        return pack(_PicklableError(error), classes)[0]
    return pack(TransferError(f"The call raised an error whose class can't be sent: {describe(error)}"))[0]


class _PicklableError:
    """A wrapper that pickles an error which pickle alone can't.

    It unpickles as the error, without a call to its constructor, and with None for attributes that can't be sent.
    """

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        args = self._error.args if _can_be_sent(self._error.args) else (str(self._error),)
        attributes = {name: value if _can_be_sent(value) else None for name, value in vars(self._error).items()}
        return _rebuild_error, (type(self._error), args, attributes)


def _rebuild_error(cls: type[BaseException], args: tuple[object, ...], attributes: dict[str, object]) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(attributes)
    return error


def _can_be_sent(value: object) -> bool:
    try:
        unpack(pack(value)[0])
    except Exception:
        return False
    return True


def _end_with_parent(channel: socket.socket, scratch: str, received: threading.Event) -> None:
    with contextlib.suppress(OSError):
        while channel.recv(1):  # the parent's receipt for the reply; then nothing, when its end closes
            received.set()
    shutil.rmtree(scratch, ignore_errors=True)
    ProcessTree(os.getpid(), spare=[os.getpid()]).kill()
    os._exit(1)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _exit_at_once() -> None:
    _flush()
    os._exit(0)


def main() -> None:
    """Serve one call in a spawned child, on the socket whose descriptor is the first argument."""
    serve(socket.socket(fileno=int(sys.argv[1])))
