"""Leak checks for a test suite."""

from collections.abc import Callable

from safetrain.doctor.diagnose import diagnose

__all__ = ["assert_no_leak"]


def assert_no_leak(fn: Callable[[], object], *, rounds: int = 12) -> None:
    """Call `fn()` repeatedly, as `safetrain.diagnose` does, and fail with the diagnosis unless it finds no leak.

    Raises:
        AssertionError: If `fn` leaks, or if the evidence can't tell.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    diagnosis = diagnose(fn, rounds=rounds)
    if diagnosis.leaking is not False:
        raise AssertionError(str(diagnosis))
