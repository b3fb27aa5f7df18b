"""The one check behind every use of another library's private API.

The package declares no upper bounds, so any such name may have moved. Each `compat.py` declares the names that a
feature needs. If one is gone, that feature raises when it is used, and nothing else is affected.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NoReturn, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class PrivateApi:
    """What one feature needs of one library.

    A name is "module:attribute.attribute". "Class()._field" stands for a field of a new instance.
    """

    library: str
    feature: str  # completes "cp_kernels relies on it for ..."
    names: tuple[str, ...] = ()
    instead: str = ""  # what the user can do without it

    def why_not(self) -> str | None:
        """The error's message, or None if all the names are there. It imports their modules."""
        for name in self.names:
            try:
                _resolve(name)
            except (ImportError, AttributeError) as error:
                return self._message(name.replace(":", ".") + (f" ({error})" if isinstance(error, ImportError) else ""))
        return None

    def why_not_on(self, owner: object, *attributes: str) -> str | None:
        """The same for the attributes of an object that has no importable name."""
        missing = next((name for name in attributes if not hasattr(owner, name)), None)
        return missing and self._message(f"{getattr(owner, '__name__', type(owner).__name__)}.{missing}")

    def require(self) -> None:
        """Call this where the feature starts, before anything is changed or sent."""
        if reason := self.why_not():
            raise RuntimeError(reason)

    def require_on(self, owner: object, *attributes: str) -> None:
        if reason := self.why_not_on(owner, *attributes):
            raise RuntimeError(reason)

    def guard(self, function: _Function) -> _Function:
        """A decorator that checks once, at import: the function itself, or one that raises.

        So it costs a call nothing, and the compiler never sees it. The names' modules must be cheap to import.
        """
        reason = self.why_not()
        return function if reason is None else cast(_Function, refusal(reason))

    def lookup(self, name: str) -> Any:
        """As `guard`, for a function of the library's own. `name` is one of `names`."""
        reason = self.why_not()
        return _resolve(name) if reason is None else refusal(reason)

    def _message(self, missing: str) -> str:
        release = f"{self.library} {getattr(sys.modules.get(self.library), '__version__', '')}".strip()
        return (
            f"a private API has moved: {release} has no {missing}, which cp_kernels relies on for {self.feature}. "
            f"Upgrade cp-kernels, or install a release of {self.library} that its manual lists as tested"
            + (f", or {self.instead}" if self.instead else "")
        )


def names_in(module: str, *attributes: str) -> tuple[str, ...]:
    return tuple(f"{module}:{attribute}" for attribute in attributes)


def refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(reason)

    return refuse


def _resolve(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = import_module(module)
    for part in path.split("."):
        found = getattr(found, part[:-2])() if part.endswith("()") else getattr(found, part)
    return found
