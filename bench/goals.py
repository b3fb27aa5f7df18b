"""The speeds that the package aims for on Hopper, and whether a run met them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from bench.problem import FORWARD, STEP
from bench.results import Row, number
from bench.settings import Settings

PREFIX = "Goal on Hopper"


class Goal(NamedTuple):
    what: str
    table: str
    case: str
    contender: str
    column: str
    least: float


GOALS = (
    Goal("packed documents, forward", f"blocks-{FORWARD}", "documents", "block=auto", "TFLOP/s", 520),
    *(
        Goal(f"a ring of 8, {mask}, {direction}", "replay-8", f"{mask}, {direction}", "replay", "% of best", least)
        for mask, least in (("full", 97), ("causal", 95))
        for direction in (FORWARD, STEP)
    ),
)


def verdicts(table: str, rows: Sequence[Row], settings: Settings) -> list[str]:
    """A note for each goal whose row was run. The goals hold for the suites' own sizes, and only on Hopper."""
    on_hopper = settings.on_gpu and not torch.version.hip and torch.cuda.get_device_capability(settings.device)[0] == 9
    if not on_hopper or settings.tokens or settings.heads or settings.attention_dtype != torch.bfloat16:
        return []
    return [
        f"{PREFIX}: {goal.what}, at {goal.least} {goal.column}: {_verdict(goal, row)}."
        for goal in GOALS
        for row in rows
        if (table, row.case, row.contender) == (goal.table, goal.case, goal.contender)
    ]


def _verdict(goal: Goal, row: Row) -> str:
    if (value := row.values.get(goal.column)) is None:
        return "not measured"
    return f"{'met' if value >= goal.least else 'MISSED'}, with {number(value)}"
