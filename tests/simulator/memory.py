"""A simulated GPU's allocations, and the bytes of them that a kernel touches."""

import ctypes
from bisect import bisect_right, insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

_POISON = 0xFF  # NaN in every floating dtype
_START = attrgetter("start")


class Region(NamedTuple):
    """Strided bytes. The last dim is the bytes of one element."""

    start: int
    shape: tuple
    strides: tuple

    @classmethod
    def of(cls, tensor):
        return cls.of_elements(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.element_size())

    @classmethod
    def of_elements(cls, start, shape, strides, size):
        return cls(start, (*shape, size), (*(stride * size for stride in strides), 1))

    @property
    def stop(self):
        return self.start + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def mask(self, allocation):
        mask = np.zeros(allocation.stop - allocation.start, dtype=bool)
        np.lib.stride_tricks.as_strided(mask[self.start - allocation.start :], self.shape, self.strides)[...] = True
        return mask


class Scatter(NamedTuple):
    """Any bytes of one allocation, as a bool for each."""

    start: int
    stop: int
    flags: bytes

    def mask(self, allocation):
        return np.frombuffer(self.flags, dtype=bool)


@dataclass(eq=False)
class Allocation:
    start: int
    stop: int
    stream: tuple  # the caching allocator gives the memory to this stream's next tensor as soon as it is freed
    thread: int = 0
    recorded: set = field(default_factory=set)  # unless these streams, from `record_stream`, still use it
    accesses: dict = field(default_factory=dict)  # stream -> (region, whether it writes) -> (time, kernel)


class Memory:
    """The live allocations, by address, since kernels and aliases know no storage."""

    def __init__(self):
        self._allocations = []

    def add(self, allocation):
        insort(self._allocations, allocation, key=_START)

    def remove(self, allocation):
        del self._allocations[bisect_right(self._allocations, allocation.start, key=_START) - 1]

    def find(self, address):
        index = bisect_right(self._allocations, address, key=_START) - 1
        return self._allocations[index] if index >= 0 and address < self._allocations[index].stop else None


def poison(storage):
    ctypes.memset(storage.data_ptr(), _POISON, storage.nbytes())
