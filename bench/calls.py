"""Counting the Python functions that a call enters: a steady stand-in for the host's time."""

import gc
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType


def python_calls(run: Callable[[], object]) -> Counter[str]:
    """Return how often `run()` enters each function on this thread, torch's and Python's own included."""
    entered: Counter[str] = Counter()

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            entered[f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"] += 1

    gc.disable()  # a collection runs finalizers
    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
        gc.enable()
    return entered
