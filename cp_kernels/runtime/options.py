"""The options of `attention`. A field of `Options` is all that declares one.

Its annotation gives its type in the op's schema, and the function that checks what the user passed. The ranks' check of
each other's arguments compares every field.
"""

import os
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np
import torch

from cp_kernels import ops
from cp_kernels.blocks import registry
from cp_kernels.plan.choice import SCHEDULES

Reader = Callable[[str, Any], Any]  # from an option's name and what was passed, to its value
_MOST = 1e18  # kernels compute in fp32, which must also hold scale / softcap


def as_python(number: Any) -> Any:
    return number.item() if isinstance(number, np.generic) else number


def _positive_unless_zero(name: str, number: float | None) -> float | None:
    """Return None for 0, as flash-attn reads it."""
    return None if number is None or number == 0 else _positive(name, number)


def _positive(name: str, number: float | None) -> float | None:
    number = as_python(number)
    if number is not None and not (isinstance(number, (int, float)) and 1 / _MOST <= number <= _MOST):
        raise ValueError(
            f"{name} is {number!r}; it must be a positive Python number from {1 / _MOST:g} to {_MOST:g}, or None"
        )
    return None if number is None else float(number)


def _probability(name: str, number: float | None) -> float:
    number = 0.0 if number is None else as_python(number)
    if not (isinstance(number, (int, float)) and 0 <= number <= 1):
        raise ValueError(f"{name} is {number!r}; it must be a Python number from 0 to 1")
    return float(number)


def _seed(name: str, seed: int | None) -> int | None:
    seed = as_python(seed)
    if seed is not None and not isinstance(seed, (int, torch.SymInt)):
        raise TypeError(f"{name} is a {type(seed).__name__}; it must be an int, the same on all ranks, or None")
    return seed if seed is None or 0 <= seed < 2**63 else seed % 2**63


def _flag(name: str, value: object) -> bool:
    return bool(value)


def _one_of(names: Collection[str], variable: str) -> Reader:
    def read(name: str, value: str | None) -> str:
        if value is None:
            name, value = variable, os.environ.get(variable) or "auto"
        if value == "auto" or value in names:
            return value
        typed = value.strip().lower() or "auto" if name == variable else value
        if typed != "auto" and typed not in names:
            raise ValueError(f"{name} is {value!r}; it must be one of auto, {', '.join(names)}")
        return typed

    return read


class Options(NamedTuple):
    scale: Annotated[float | None, _positive]
    softcap: Annotated[float | None, _positive_unless_zero]
    dropout: Annotated[float, _probability]
    dropout_seed: Annotated[int | None, _seed]
    return_lse: Annotated[bool, _flag]
    block: Annotated[str, _one_of(registry.ALL_NAMES, "CP_KERNELS_BLOCK")]
    ops: Annotated[str, _one_of(ops.NAMES, "CP_KERNELS_OPS")]
    schedule: Annotated[str, _one_of(SCHEDULES, "CP_KERNELS_SCHEDULE")]


_READERS: dict[str, Reader] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items()
}


def read_option(name: str, value: object) -> Any:
    return _READERS[name](name, value)


def read_options(**given: object) -> Options:
    return Options(*[read(name, given[name]) for name, read in _READERS.items()])
