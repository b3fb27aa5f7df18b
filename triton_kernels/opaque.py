"""Integers that Triton cannot specialise a kernel on, so that a new length never compiles a new kernel.

Triton compiles again whenever an integer argument becomes 1, a multiple of 16 or too large for 32 bits, or stops
being so, and `do_not_specialize` does not reach into tuples. An opaque integer is always a 64-bit multiple of 16.
"""

from collections.abc import Iterable

import triton
import triton.language as tl


def opaque(values: Iterable[int]) -> tuple[int, ...]:
    """Hide integers from 0 to 2**58, in the launcher."""
    return tuple([value << 4 | 1 << 62 for value in values])


@triton.jit
def reveal(values: tl.tuple) -> tl.tuple:
    """The tuple of integers again, in the kernel."""
    return [(value.to(tl.int64) ^ (1 << 62)) >> 4 for value in values]
