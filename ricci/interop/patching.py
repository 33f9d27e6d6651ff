"""Changes to other libraries: made when they are imported, and undone on request."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_INHERITED = object()


class Patches(contextlib.ExitStack):
    """`close` undoes them, the last one first."""

    def set(self, target: object, name: str, value: object) -> None:
        before = vars(target).get(name, _INHERITED)
        setattr(target, name, value)
        if before is _INHERITED:
            self.callback(delattr, target, name)
        else:
            self.callback(setattr, target, name, before)

    def when_imported(self, name: str, action: Callable[[], object]) -> None:
        """Runs `action` now if the module is loaded, and otherwise straight after it is."""
        if name in sys.modules:
            action()
        else:
            finder = _ImportWatcher(name, action)
            sys.meta_path.insert(0, finder)
            self.callback(finder.remove)


class _ImportWatcher:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action, self.is_searching = name, action, False

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True  # Python holds its import lock here
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, watcher: _ImportWatcher) -> None:
        self.loader, self.watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        if self.watcher in sys.meta_path:
            self.watcher.remove()
            self.watcher.action()
