"""Acting on a module only once the program has imported it, in its own order."""

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, act: Callable[[], None]) -> Callable[[], None]:
    """Call `act` as soon as a module has loaded, or now if it has. Return a function that calls that off."""
    waiter = _Waiter(name, act)
    if name in sys.modules:
        act()
    else:
        sys.meta_path.insert(0, waiter)
    return waiter.cancel


class _Waiter(importlib.abc.MetaPathFinder):
    """A finder that leaves the search to the others, and adds its action to the loader that they choose."""

    def __init__(self, name: str, act: Callable[[], None]) -> None:
        self._name, self._act, self._is_searching = name, act, False

    def cancel(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        loader, load = spec.loader, spec.loader.exec_module

        def load_and_act(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            load(module)
            self.cancel()
            self._act()

        vars(loader)["exec_module"] = load_and_act
        return spec
