"""The registry of every change that this package makes to another library or to a user's object."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from torch.utils.hooks import RemovableHandle

_T = TypeVar("_T")


class Ref(Generic[_T]):
    """A weak reference that can be copied and pickled. In a deep copy of its target, it refers to the copy."""

    def __init__(self, target: _T | None) -> None:
        self._reference = None if target is None else weakref.ref(target)

    def __call__(self) -> _T | None:
        return None if self._reference is None else self._reference()

    def __reduce__(self) -> tuple[Any, ...]:
        return Ref, (self(),)


class Patches:
    """Attributes and hooks that are undone together. It keeps no patched object alive, and is copied with a model."""

    def __init__(self) -> None:
        self._attributes: list[tuple[Ref[Any], str, Any, tuple[Any, ...]]] = []  # owner, name, ours, (theirs,) or ()
        self._hooks: list[RemovableHandle] = []
        self._others: list[Callable[[], object]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of an instance, a class or a Python module."""
        self._attributes.append((Ref(owner), name, value, (vars(owner)[name],) if name in vars(owner) else ()))
        _write(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Make `owner.name(...)` call `wrapper(stock, ...)`. For a method on a class, the instance follows `stock`."""
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        is_bound_to_class = isinstance(vars(owner).get(name), classmethod | staticmethod)
        self.set(owner, name, staticmethod(patched) if is_bound_to_class else patched)

    def add_hooks(self, *handles: RemovableHandle) -> None:
        self._hooks += handles

    def on_undo(self, undo: Callable[[], object]) -> None:
        """For a change that is neither an attribute nor a hook."""
        self._others.append(undo)

    def undo(self) -> None:
        """Remove the hooks, and restore each attribute that nobody has replaced since."""
        while self._others:
            self._others.pop()()
        while self._hooks:
            self._hooks.pop().remove()
        while self._attributes:
            reference, name, ours, theirs = self._attributes.pop()
            if (owner := reference()) is not None and name in vars(owner) and vars(owner)[name] is ours:
                _write(owner, name, *theirs)

    def __bool__(self) -> bool:
        return bool(self._attributes or self._hooks or self._others)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


Installer = Callable[[Patches], None]

# The patches that hold for the whole process, by the function that made them, and the objects that need each.
_installed: dict[Installer, tuple[Patches, weakref.WeakSet[Any]]] = {}


def install(installer: Installer, user: object) -> None:
    """Run `installer` unless its patches are in place. They stay until every `user` of theirs is released."""
    if installer not in _installed:
        patches = Patches()
        try:
            installer(patches)
        except BaseException:
            patches.undo()
            raise
        _installed[installer] = patches, weakref.WeakSet()
    _installed[installer][1].add(user)


def release(user: object) -> None:
    """Undo the process-wide patches that only `user` needed."""
    for installer, (patches, users) in reversed(list(_installed.items())):
        users.discard(user)
        if not users:
            patches.undo()
            del _installed[installer]


def _write(owner: Any, name: str, *value: Any) -> None:
    """Set the attribute, or without a value delete it. This bypasses an instance's `__setattr__`."""
    if isinstance(owner, type):
        setattr(owner, name, *value) if value else delattr(owner, name)
    elif value:
        vars(owner)[name] = value[0]
    else:
        del vars(owner)[name]
