"""Choices that the cost model makes only for large calls, forced on small ones."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from cp_kernels.plan.heads import assign_heads
from cp_kernels.plan.stages import Staging
from cp_kernels.runtime import call, programs


@contextmanager
def preparing_anew():
    """Around a mock of something that only a program's first call reaches."""
    programs.forget()
    try:
        yield
    finally:
        programs.forget()


class Choice(NamedTuple):
    width: int = 1
    depth: int = 1
    ring_groups: int = 1
    ulysses_groups: int = 1
    key_parts: int = 1  # if the width is 1

    def staging(self, ring, kv_heads):
        widths = tuple(min(self.width, ring - 1 - start) for start in range(0, ring - 1, self.width))
        return Staging(widths, self.depth, min(self.ring_groups, kv_heads), self.key_parts if self.width == 1 else 1)

    @contextmanager
    def forced(self):
        def choose_staging(schedule, work, sizes, hardware, backward):
            return self.staging(work.ring, sizes.kv_heads)

        def choose_assignment(schedule, work, sizes, hardware, ulysses):
            return assign_heads(sizes.heads, sizes.kv_heads, ulysses, self.ulysses_groups, split_kv=work.ring == 1)

        with (
            preparing_anew(),
            mock.patch.multiple(call, choose_staging=choose_staging, choose_assignment=choose_assignment),
        ):
            yield


IN_GROUPS = Choice(width=2, depth=2, ring_groups=3, ulysses_groups=4)
