"""One thread at a time in a model, whose hooks keep the state of the call in progress."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from cp_kernels.peers.waiting import Waiting


class Turns:
    """Threads that take their turns in another order on another rank fail the ranks' check."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._outermost = 0  # the id of the module that it entered first

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, ()

    @contextmanager
    def around(self, module: nn.Module) -> Iterator[list[RemovableHandle]]:
        """Place the hooks that it is to protect inside. torch 2.9's compiler mixes hooks up if one was prepended."""
        handles = [module.register_forward_pre_hook(self._enter)]
        yield handles
        handles.append(module.register_forward_hook(self._leave, always_call=True))

    def _enter(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() or self._thread is threading.current_thread():
            return
        with self._changed:
            if self._is_taken():
                with Waiting("another thread to leave the model"):
                    while self._is_taken():  # an interrupted thread ends without leaving
                        self._changed.wait(timeout=1)
            self._thread, self._outermost = threading.current_thread(), id(module)

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        with self._changed:
            if self._thread is threading.current_thread() and self._outermost == id(module):
                self._thread = None
                self._changed.notify()

    def _is_taken(self) -> bool:
        return self._thread is not None and self._thread.is_alive()
