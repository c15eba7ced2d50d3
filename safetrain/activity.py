"""Which runs are under way in this process, so that nothing clears TensorFlow's state beneath one."""

import contextlib
from collections.abc import Iterator

_under_way: list[str] = []


@contextlib.contextmanager
def running(name: str) -> Iterator[None]:
    """Mark a run, such as "fit", as under way in any thread."""
    _under_way.append(name)
    try:
        yield
    finally:
        _under_way.remove(name)


def current() -> str | None:
    """Return the name of the outermost run under way, if there is one."""
    return next(iter(_under_way), None)
