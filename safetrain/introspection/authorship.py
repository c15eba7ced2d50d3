"""Tells the user's own code from a library's."""

import functools
import inspect
import os
import re
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable
from typing import Any

from safetrain import packages

_NEVER_THE_USERS = ("safetrain", "tensorflow", *packages.KERAS)
_LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), os.path.dirname(packages.__file__))
    if folder != sys.prefix  # which Windows lists, and which may be the project's own folder
)
_INSTALLED_OR_GENERATED = re.compile(
    r"[\\/](site|dist)-packages[\\/]|__autograph_generated_file|^<(frozen|attrs|decorator)"
)


def is_users(code: Any, own_packages: Collection[str] = ()) -> bool:
    """Tell whether a function, a class, a module, a frame or a file name is the user's.

    It is, unless it is part of Python or installed. `own_packages` are the user's although they are installed.
    """
    file, package = _origin(code)
    is_pythons = package.startswith("namedtuple_") or (not file and package in sys.stdlib_module_names)
    if package in _NEVER_THE_USERS or is_pythons:
        return False
    return package in own_packages or not _is_library_file(file)


def packages_of(roots: Iterable[Any]) -> frozenset[str]:
    """Return the packages of the functions and methods among `roots`. Whoever passes such a function owns its code."""
    return frozenset(_top_level(getattr(root, "__module__", None)) for root in roots if inspect.isroutine(root))


def _origin(code: Any) -> tuple[str, str]:
    """Return the file and the top-level package, or "" for what is unknown."""
    if isinstance(code, str):
        return code, ""
    if inspect.isframe(code):
        return code.f_code.co_filename, _top_level(code.f_globals.get("__name__"))
    if inspect.isfunction(code):  # `functools.wraps` changes a wrapper's `__module__`, but not its globals
        return code.__code__.co_filename, _top_level(code.__globals__.get("__name__"))
    name = code.__name__ if inspect.ismodule(code) else code.__module__
    module = code if inspect.ismodule(code) else sys.modules.get(name)
    return getattr(module, "__file__", None) or "", _top_level(name)


@functools.lru_cache(maxsize=4096)
def _is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or bool(_INSTALLED_OR_GENERATED.search(file))


def _top_level(module: str | None) -> str:
    return (module or "").partition(".")[0]
