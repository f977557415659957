"""Acting when the program imports a library, for one that is too slow to import just in case."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

Action = Callable[[ModuleType], None]


def when_imported(name: str, action: Action) -> None:
    """Pass the module to `action` now, or else as soon as it has been imported."""
    if sys.modules.get(name):
        action(importlib.import_module(name))  # This waits for a thread that is still importing it.
        return
    _watcher.actions[name] = action
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


class _Watcher:
    """It finds nothing by itself, and only wraps the loader that another finder has chosen."""

    def __init__(self) -> None:
        self.actions: dict[str, Action] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and cast(Any, _Loader(spec.loader, self.actions[name]))
                return spec
        return None


class _Loader:
    def __init__(self, inner: Any, action: Action) -> None:
        self._inner = inner
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._inner
        self._inner.exec_module(module)
        self._action(module)


_watcher = _Watcher()
