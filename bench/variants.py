"""The Triton kernel's variants as contenders, through the same public call as `block="triton"`."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from bench import contenders
from bench.problem import Problem
from bench.race import Contender, Trial
from cp_kernels.blocks.triton.configs import Variant
from cp_kernels.blocks.triton.kernel import KERNEL, VARIANTS

_T = TypeVar("_T")


def triton_variants(problem: Problem, direction: str) -> dict[str, Contender]:
    """All but the default."""
    return {f"block={kernel.name}": partial(_trial, kernel.variant, problem, direction) for kernel in VARIANTS[1:]}


def _trial(variant: Variant, problem: Problem, direction: str) -> Trial:
    run, check = _as_default(variant, partial(contenders.ours, problem, direction, "triton"))
    return Trial(partial(_as_default, variant, run), partial(_as_default, variant, check))


def _as_default(variant: Variant, function: Callable[[], _T]) -> _T:
    """`block=` names only families. This clears no cache and adds no time, as patching the registry would."""
    default, KERNEL.variant = KERNEL.variant, variant
    try:
        return function()
    finally:
        KERNEL.variant = default
