"""Where the measuring code says how far it is. It may be in another process than the bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Update(NamedTuple):
    doing: str
    done: int
    total: int


listeners: list[Callable[[Update], None]] = []


def tell(doing: str, done: int = 0, total: int = 1) -> None:
    for listener in listeners:
        listener(Update(doing, done, total))


@contextmanager
def listening(listener: Callable[[Update], None]) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
