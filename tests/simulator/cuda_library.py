"""Our CUDA library, with its threads run in turn on the host. What a launch touches is read from its arguments."""

import ctypes
import struct
from functools import partial
from types import SimpleNamespace

import numpy as np

from cp_kernels.ops import native_ops
from cp_kernels.plan.pieces import MAX_TERMS
from tests.ops import builds
from tests.simulator import driver
from tests.simulator.memory import Region
from tests.simulator.timeline import TIMELINE

_NAME = "cuda_on_host"
_ELEMENT_SIZES = (4, 2, 2)  # by `Dtype` in csrc/api.h, whose structs are all of 64-bit words
_JOB_WORDS = 18


def build():
    sources = [*builds.SOURCES[_NAME], *sorted(builds.CSRC.rglob("*.h"))]
    return driver.built(_NAME, sources, partial(builds.build, _NAME))


def install():
    open_library = native_ops.open_library

    def open_on_host(path, compiler):
        if "cuda" not in path.name:
            return open_library(path, compiler)
        library = open_library(build(), compiler)
        entries = {name: partial(_launch, library, name) for name in _REGIONS}
        return SimpleNamespace(cp_why_not=library.cp_why_not, **entries)

    native_ops.open_library = open_on_host


def _launch(library, name, arguments, threads, stream):
    reads, writes = _REGIONS[name](struct.unpack(f"{len(arguments) // 8}q", arguments))
    reads, writes = ([region for region in regions if all(region.shape)] for regions in (reads, writes))
    TIMELINE.launch(f"cuda::{name}", (driver.current_stream()[0], stream), reads, writes)
    TIMELINE.captured(partial(_launch, library, name, arguments, threads, stream))
    return getattr(library, name)(arguments, threads, 0)


def _accumulate_regions(words):
    shape, tensors = words[:4], np.reshape(words[5 : 5 + 6 * (1 + words[4])], (-1, 6)).tolist()
    result, *terms = (
        Region.of_elements(data, shape, strides, _ELEMENT_SIZES[dtype]) for data, dtype, *strides in tensors
    )
    return terms, [result]


def _merge_regions(words):
    (outs, results), lses = _accumulate_regions(words), np.reshape(words[5 + 6 * (1 + MAX_TERMS) :], (-1, 4)).tolist()
    new_lse, *lses = (Region.of_elements(data, words[:3], strides, 4) for data, *strides in lses[: 1 + len(outs)])
    return outs + lses, [*results, new_lse]


def _copy_regions(words):
    table, count, _, *addresses = words
    reads, writes = [Region.of_elements(table, (count * _JOB_WORDS,), (1,), 8)], []
    for job in struct.iter_unpack(f"{_JOB_WORDS}q", ctypes.string_at(table, 8 * count * _JOB_WORDS)):
        _, width, units, *inner = job[:6]
        shape = (units // int(np.prod(inner)), *inner)
        for regions, (slot, offset, *strides) in ((reads, job[6:12]), (writes, job[12:])):
            regions.append(Region.of_elements(addresses[slot] + offset, shape, strides, width))
    return reads, writes


_REGIONS = {"cp_accumulate": _accumulate_regions, "cp_merge": _merge_regions, "cp_copy": _copy_regions}
