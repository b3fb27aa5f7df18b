"""Checking that the ranks agree, so that a difference is an error on all of them rather than a hang."""

import hashlib
import json
import os
import struct
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cp_kernels.parallel import differences, network, transport
from cp_kernels.parallel.channel import channel_of
from cp_kernels.parallel.mesh import Grid

_ERROR = "error"
_SUMMARY = struct.Struct("<8s2q")  # the facts' digest, and two lengths
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False, "": True}


def is_enabled() -> bool:
    value = os.environ.get("CP_KERNELS_CHECK", "")
    if (enabled := _SWITCH.get(value.strip().lower())) is None:
        raise ValueError(f"CP_KERNELS_CHECK is {value!r}; it must be 0 or 1")
    return enabled


def checks(grid: Grid) -> bool:
    """Whether calls on this grid compare their arguments. All of its ranks ask together, and get one answer."""
    return grid.checked and network.has_peers(grid) and is_enabled() and channel_of(grid) is not None


def require_agreement(
    grid: Grid, facts: Mapping[str, object], remedy: str, lengths: tuple[int, int] = (0, 0)
) -> list[list[int]]:
    """Raise on every rank unless all have the same facts. Return each rank's `lengths`, which may differ.

    This costs one small exchange between the hosts, or without their channel a collective and a host sync. The facts
    themselves travel only when their digests differ.
    """
    reports, all_lengths = _compare(grid, facts, lengths, differences.report_of)
    if failures := [f"rank {rank}: {report[_ERROR]}" for rank, report in enumerate(reports) if _ERROR in report]:
        raise ValueError("another rank was given a bad argument. " + "; ".join(failures))
    if reports:
        raise ValueError(f"the ranks disagree on {differences.describe(reports)}. {remedy}")
    return all_lengths


def report_failure(grid: Grid, error: Exception) -> None:
    """Take this rank's part in the others' `require_agreement`, and make it raise."""
    _compare(grid, {_ERROR: str(error)}, (0, 0), dict)


def gather_reports(grid: Grid, report: dict[str, str]) -> list[dict[str, str]]:
    """Every rank's report, in rank order."""
    return _compare(grid, report, (0, 0), dict)[0] or [report] * grid.world


def _compare(
    grid: Grid, facts: Mapping[str, object], lengths: tuple[int, int], report_of: Callable[[Any], object]
) -> tuple[list[Any], list[list[int]]]:
    """Every rank's report, or none if they are all the same; and every rank's lengths."""
    digest = hashlib.blake2b(repr(facts).encode(), digest_size=8).digest()
    summaries = list(_SUMMARY.iter_unpack(_all_gather(grid, _SUMMARY.pack(digest, *lengths))))
    reports = []
    if any(summary[0] != digest for summary in summaries):
        text = json.dumps(report_of(facts)).encode()
        (size,) = max(struct.iter_unpack("<q", _all_gather(grid, struct.pack("<q", len(text)))))
        texts = _all_gather(grid, text.ljust(size))
        reports = [json.loads(texts[start : start + size]) for start in range(0, len(texts), size)]
    return reports, [list(summary[1:]) for summary in summaries]


def _all_gather(grid: Grid, own: bytes) -> bytes:
    if not network.has_peers(grid):
        return own * grid.world
    if is_enabled() and (channel := channel_of(grid)):
        return channel.all_gather(own, "the other ranks of its mesh to compare their arguments")
    return transport.all_gather(torch.frombuffer(bytearray(own), dtype=torch.uint8), grid).numpy().tobytes()
