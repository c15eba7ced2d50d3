"""What safetrain raises and warns. Where Keras raises ValueError or TypeError, so does safetrain."""


class SafeTrainError(Exception):
    """The base of safetrain's own errors."""


class TraceError(SafeTrainError):
    """A step can't run as a graph, or would silently do something else there than it does eagerly."""


class RetraceError(SafeTrainError):
    """A step needs more traces than `max_traces` allows."""


class MemoryLimitError(SafeTrainError, MemoryError):
    """The process has passed its memory limit, or would if the run began."""


class CheckpointError(SafeTrainError):
    """A checkpoint can't be written, or doesn't belong to this run."""


class SafeTrainWarning(UserWarning):
    """The category of safetrain's warnings, for `warnings.filterwarnings`."""
