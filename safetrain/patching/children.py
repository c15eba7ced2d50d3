"""Under a patch with a checkpoint directory, has a child process say that its fits aren't saved.

Children come in no certain order, so no one directory could tell their fits apart.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from safetrain import activity, packages
from safetrain.messages import tell
from safetrain.patching.imports import when_imported

_LAUNCHERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn")
# It runs before the child has its parent's `sys.path`, on which alone safetrain may be.
_IN_THE_CHILD = f"""
import contextlib
with contextlib.suppress(ImportError):
    from {__name__} import watch_for_fits
    watch_for_fits()
"""


@functools.cache
def tell_of_an_unsaved_fit() -> None:
    tell(
        "a fit in a child process isn't saved, since the checkpoint directory serves the script's own process. "
        "Train there, or give each child a directory of its own: safetrain.patch(checkpoint_dir=...)."
    )


@contextlib.contextmanager
def warned() -> Iterator[None]:
    """For the length of the block, add `_Warning` to what a new Python process is first sent."""
    with contextlib.ExitStack() as undo:

        def wrap(name: str) -> None:
            module: Any = sys.modules[name]
            prepare = module.get_preparation_data
            module.get_preparation_data = lambda *args, **kwargs: {**prepare(*args, **kwargs), "safetrain": _Warning()}
            undo.callback(setattr, module, "get_preparation_data", prepare)

        for name in _LAUNCHERS:
            undo.callback(when_imported(name, functools.partial(wrap, name)))
        yield


class _Warning:
    """An object whose unpickling prepares the child."""

    def __reduce__(self) -> tuple[Callable[..., None], tuple[str, dict[str, Any]]]:
        return exec, (_IN_THE_CHILD, {})


def watch_for_fits() -> None:
    for package in packages.KERAS:
        when_imported(package, functools.partial(_wrap_fit, package))


def _wrap_fit(package: str) -> None:
    """Stand in front of `make_train_function`, which Keras's loop calls and ours doesn't."""
    make = (model := sys.modules[package].Model).make_train_function

    @functools.wraps(make)
    def tell_and_make(self: Any, *args: Any, **kwargs: Any) -> Any:
        if activity.current() is None:  # or the child has a patch of its own
            tell_of_an_unsaved_fit()
        return make(self, *args, **kwargs)

    model.make_train_function = tell_and_make
