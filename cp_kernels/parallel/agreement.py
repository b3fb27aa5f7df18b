"""Checking that the ranks agree, so that a difference is an error on all of them rather than a hang."""

import hashlib
import json
from collections.abc import Mapping

import torch

from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid

_ERROR = "error"


def require_agreement(
    grid: Grid, facts: Mapping[str, object], remedy: str, lengths: tuple[int, int] = (0, 0)
) -> list[list[int]]:
    """Raise on every rank unless all have the same facts. Return each rank's `lengths`, which may differ.

    This costs one small collective and a host sync. The facts themselves travel only when their digests differ.
    """
    reports, all_lengths = _compare(grid, {name: repr(fact) for name, fact in facts.items()}, lengths)
    if failures := [f"rank {rank}: {report[_ERROR]}" for rank, report in enumerate(reports) if _ERROR in report]:
        raise ValueError("another rank was given a bad argument. " + "; ".join(failures))
    if reports:
        raise ValueError(f"the ranks disagree on {_differences(reports)}. {remedy}")
    return all_lengths


def report_failure(grid: Grid, error: Exception) -> None:
    """Take this rank's part in the others' `require_agreement`, and make it raise."""
    _compare(grid, {_ERROR: str(error)}, (0, 0))


def gather_reports(grid: Grid, report: dict[str, str]) -> list[dict[str, str]]:
    """Every rank's report, in rank order."""
    return _compare(grid, report, (0, 0))[0] or [report] * grid.world


def _compare(
    grid: Grid, report: dict[str, str], lengths: tuple[int, int]
) -> tuple[list[dict[str, str]], list[list[int]]]:
    """Every rank's report, or none if they are all the same; and every rank's lengths."""
    text = json.dumps(report).encode()
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())
    summaries = transport.all_gather(torch.tensor([digest, len(text), *lengths], device="cpu"), grid).tolist()
    reports = []
    if any(summary[0] != digest for summary in summaries):
        padded = text.ljust(max(summary[1] for summary in summaries))
        texts = transport.all_gather(torch.tensor(list(padded), dtype=torch.uint8, device="cpu"), grid).tolist()
        reports = [json.loads(bytes(text)) for text in texts]
    return reports, [summary[2:] for summary in summaries]


def _differences(reports: list[dict[str, str]]) -> str:
    found = []
    for name in dict.fromkeys(name for report in reports for name in report):
        holders: dict[str, list[int]] = {}
        for rank, report in enumerate(reports):
            holders.setdefault(report.get(name, "absent"), []).append(rank)
        if len(holders) > 1:
            values = ", ".join(f"{value[:120]} on ranks {ranks}" for value, ranks in holders.items())
            found.append(f"{name} ({values})")
    return " and ".join(found)
