"""What happens when a TensorFlow or Keras release has moved one of its private names.

Private modules load on first use, and each function that uses a private name is marked `needed` or `optional`.
"""

import functools
import importlib
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

from safetrain.errors import SafeTrainError
from safetrain.messages import warn

TESTED_RELEASES = "TensorFlow 2.18 and 2.22, with Keras 3.12 to 3.16"

Function = TypeVar("Function", bound=Callable[..., Any])

_reported: set[str] = set()


class Module:
    """A private module, imported when one of its names is first read."""

    def __init__(self, name: str) -> None:
        self.__name = name

    @functools.cached_property
    def imported(self) -> Any:
        return importlib.import_module(self.__name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.imported, name)


def needed(function: Function) -> Function:
    """Mark a function that training can't do without: if a name is gone, one error says which releases work."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            if not _is_a_missing_name(error):
                raise
            raise SafeTrainError(
                f"This TensorFlow or Keras lacks a private name that safetrain needs ({error}). "
                f"safetrain is tested on {TESTED_RELEASES}. Install one of those, or upgrade safetrain."
            ) from error

    return cast(Function, call)


def optional(fallback: Any) -> Callable[[Function], Function]:
    """Mark a function that serves only a cure or a hint: if a name is gone, it warns once and returns `fallback`."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError) as error:
                if not _is_a_missing_name(error):
                    raise
                if str(error) not in _reported:
                    _reported.add(str(error))
                    warn(
                        f"This TensorFlow or Keras lacks a private name that safetrain uses to cure or to name a leak "
                        f"({error}). Training goes on without it. safetrain is tested on {TESTED_RELEASES}."
                    )
                return fallback

        return cast(Function, call)

    return decorate


def _is_a_missing_name(error: Exception) -> bool:
    """Tell our own failed look-up from an error in code that we called, such as the user's."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return modules[-1].startswith((__package__, "importlib", "_frozen_importlib"))
