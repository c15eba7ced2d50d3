"""Tells the user's own code from a library's."""

import inspect
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

from safetrain import packages

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Authorship:
    """The judge of code: it is the user's unless installed. A package that a root comes from is the user's too."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._packages = {_package(getattr(root, "__func__", root)) for root in roots if inspect.isroutine(root)}

    def is_users(self, definition: Any) -> bool:
        """Judge a function, a class or a module."""
        if inspect.isfunction(definition):
            return self.is_users_code(definition.__code__, definition.__globals__)
        module = definition if inspect.ismodule(definition) else sys.modules.get(definition.__module__)
        return self._judge(getattr(module, "__file__", None) or "", _package(definition))

    def is_users_code(self, code: CodeType, namespace: Mapping[str, Any]) -> bool:
        return self._judge(code.co_filename, (namespace.get("__name__") or "").split(".")[0])

    def _judge(self, path: str, package: str) -> bool:
        if package in ("safetrain", *packages.KERAS, "tensorflow") or (not path and package in sys.stdlib_module_names):
            return False
        installed = "-packages" in path or path.startswith((_STANDARD_LIBRARY, "<frozen"))
        return not installed or package in self._packages


def _package(definition: Any) -> str:
    module = definition.__name__ if inspect.ismodule(definition) else getattr(definition, "__module__", None)
    return (module or "").split(".")[0]
