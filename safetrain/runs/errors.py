"""How a call in another process can fail, other than by raising its own error or passing its memory limit."""

from safetrain.errors import SafeTrainError


class TransferError(SafeTrainError):
    """A function, an argument or a result can't be sent between the processes."""


class ChildKilledError(SafeTrainError):
    """The error of a call whose process was ended by a signal from outside the program."""


class ChildCrashedError(SafeTrainError):
    """The call's process crashed in native code, or exited without a result."""


class ChildTimeoutError(SafeTrainError, TimeoutError):
    """The call took longer than its `timeout`, and its process was killed."""


class ChildTraceback(Exception):
    """The `__cause__` of an error that was raised in another process: its traceback there, as text."""
