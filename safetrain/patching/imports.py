"""Acting on a module only once the program has imported it, in its own order."""

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

from safetrain import packages

_waiters: dict[str, "_Waiter"] = {}


def when_imported(name: str, act: Callable[[], None]) -> Callable[[], None]:
    """Call `act` as soon as a module has loaded, or now if it has. Return a function that calls that off."""
    if name in sys.modules and name not in _waiters:
        act()
        return lambda: None
    waiter = _waiters.get(name) or _Waiter(name)
    waiter.acts.append(act)
    return lambda: waiter.call_off(act)


def when_keras_is_imported(act: Callable[[], None]) -> Callable[[], None]:
    """Call `act` once, as soon as either of Keras's packages has loaded. Return a function that calls that off."""
    pending = [act]
    with contextlib.ExitStack() as undo:
        for package in packages.KERAS:
            undo.callback(when_imported(package, lambda: pending.pop()() if pending else None))
        return undo.pop_all().close


class _Waiter(importlib.abc.MetaPathFinder):
    """A finder that leaves the search to the others, and adds its actions to the loader that they choose."""

    def __init__(self, name: str) -> None:
        self._name, self._is_searching = name, False
        self.acts: list[Callable[[], None]] = []
        _waiters[name] = self
        sys.meta_path.insert(0, self)

    def call_off(self, act: Callable[[], None]) -> None:
        self.acts = [each for each in self.acts if each is not act]
        if not self.acts:
            self._leave()

    def _leave(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            del _waiters[self._name]

    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            kind = _Loader if hasattr(spec.loader, "exec_module") else _OldLoader
            spec.loader = kind(spec, self._loaded)  # type: ignore[assignment]
        return spec

    def _loaded(self) -> None:
        self._leave()
        for act in self.acts:
            act()


class _OldLoader:
    """A stand-in for a loader that has only `load_module`, as MLflow's has. It steps aside as the loading begins."""

    def __init__(self, spec: ModuleSpec, loaded: Callable[[], None]) -> None:
        self._spec, self._loader, self._loaded = spec, cast(Any, spec.loader), loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def load_module(self, name: str) -> ModuleType:
        self._spec.loader = self._loader
        module = self._loader.load_module(name)
        self._loaded()
        return module


class _Loader(_OldLoader):
    """A stand-in for a loader of today's kind."""

    def exec_module(self, module: ModuleType) -> None:
        if cast(Any, self._spec.loader) is self:  # or another hook has wrapped it in turn
            self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._loaded()
