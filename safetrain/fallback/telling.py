"""Times the line that says that a call runs in Keras's loop: before its first step, and only if Keras can run it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from safetrain._private import graphs
from safetrain._private.intercepts import intercepted


@contextlib.contextmanager
def once_keras_has_traced(tell: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Call `tell` once, as this thread first runs a finished trace, or as the block ends well.

    The function that it yields does so at once.
    """
    thread, pending = threading.get_ident(), [tell]

    def now() -> None:
        while pending:
            pending.pop()()

    def run(call: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
        is_a_step = pending and threading.get_ident() == thread and not graphs.open_graphs()
        if is_a_step and any(word in str(function.name) for word in ("step", "_function")):
            now()
        return call(function, *args, **kwargs)

    with intercepted("the runtime calls a function", run):
        yield now
    now()
