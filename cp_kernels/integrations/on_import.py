"""Acting on a library when the user imports it, so that importing this package does not."""

import importlib.util
import logging
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from cp_kernels.model.state import BACKEND

_logger = logging.getLogger("cp_kernels")
_failures: dict[str, str] = {}  # each library's first


def when_imported(module_name: str, callback: Callable[[], None]) -> None:
    """Call `callback` once, as soon as the module has run: at once if it already has.

    An error is logged and kept for `why_not_registered`, since the script may not want this package for that library.
    """

    def attempt() -> None:
        try:
            callback()
        except Exception as error:
            library = module_name.partition(".")[0]
            _failures.setdefault(library, f'"{BACKEND}" could not be registered with {library}: {error}')
            _logger.warning("%s", _failures[library])

    if module_name in sys.modules:
        attempt()
    else:
        sys.meta_path.insert(0, _Watcher(module_name, attempt))


def why_not_registered(library: str) -> str | None:
    return _failures.get(library)


class _Watcher(MetaPathFinder):
    def __init__(self, module_name: str, callback: Callable[[], None]) -> None:
        self.module_name, self.callback = module_name, callback
        self.armed = True  # a flag, since removing a finder while an import walks the list would skip the next one

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.module_name or not self.armed:
            return None
        self.armed = False
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.armed = True  # a search need not be followed by an import
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, self)
        return spec


class _NotifyingLoader(Loader):
    def __init__(self, loader: Loader, watcher: _Watcher) -> None:
        self.loader, self.watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.watcher.armed = False
        self.watcher.callback()
