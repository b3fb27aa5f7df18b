"""Stages: the order in which a ring computes and sends. A stage is some peers' keys, for some K/V heads."""

from functools import lru_cache
from typing import NamedTuple

from cp_kernels.plan.schedule import Schedule, Step


class Staging(NamedTuple):
    """How a ring divides its work in one direction. All of its ranks must have the same."""

    widths: tuple[int, ...]  # the number of peers in each step after a rank's own keys
    depth: int = 1  # how many stages' K/V travel ahead of the one that computes, and how many stages' dK/dV behind it
    head_groups: int = 1  # each group of K/V heads takes all the steps before the next starts
    key_parts: int = 1  # with one peer at a time, the steps that its keys are cut into, so that the first starts early

    @property
    def remote_steps(self) -> int:
        return len(self.widths) * self.key_parts

    def describe(self) -> str:
        name = "ring" if self == Staging.ring(sum(self.widths) + 1) else "staged"
        groups = f", for each of {self.head_groups} groups of heads" if self.head_groups > 1 else ""
        parts = f" in {self.key_parts} parts" if self.key_parts > 1 else ""
        return f"{name} (own keys, then {' + '.join(map(str, self.widths))} peers{parts}{groups})"

    @staticmethod
    def ring(size: int) -> "Staging":
        return Staging((1,) * (size - 1))


class Batch(NamedTuple):
    """Messages that are posted together. A round is a stage with other ranks' keys; rounds count from 0."""

    fetched: int | None  # the round whose K/V it carries
    returned: int | None  # and whose dK/dV


class Stage(NamedTuple):
    group: int  # of K/V heads
    step: int  # an index into the schedule's steps
    round_index: int | None  # None for a rank's own keys
    batches: tuple[Batch, ...]  # posted before it computes
    awaits: int | None  # the next stage's round


@lru_cache(maxsize=128)
def stages(staging: Staging, backward: bool) -> tuple[tuple[Stage, ...], ...]:
    """Return the stages of each group of heads. They are the same on all ranks, which so post batches in one order.

    Before a stage computes, the K/V of the stages ahead are posted, a batch for each, and with the last of them the
    dK/dV of the stage before.
    """
    remote = staging.remote_steps
    steps = 1 + remote + (backward and remote > 0)
    groups, posted = [], 0
    for group in range(staging.head_groups):
        rounds = [None, *range(group * remote, (group + 1) * remote), None, None]
        found = []
        for step in range(steps):
            begun = group * remote + min(step, remote)
            due = min(begun + staging.depth, staging.head_groups * remote)
            batches = [Batch(round_index, None) for round_index in range(posted, due)]
            if backward and step and rounds[step - 1] is not None:
                batches.append(Batch(batches.pop().fetched if batches else None, rounds[step - 1]))
            found.append(Stage(group, step, rounds[step], tuple(batches), rounds[step + 1]))
            posted = due
        groups.append(tuple(found))
    return tuple(groups)


def rounds_of(schedule: Schedule, head_groups: int) -> list[tuple[int, Step]]:
    """Return each round's group of heads and its step."""
    return [(group, step) for group in range(head_groups) for step in schedule.steps if step.width]


def growing_widths(peers: int, growth: int, backward: bool) -> tuple[int, ...]:
    """As few steps as hide their messages, where a peer's keys take `growth` times as long to compute as to send.

    The steps up to each one arrive while those before it compute. Backward also narrows towards its end, since a
    step's dK/dV leave while those after it compute.
    """
    front: list[int] = []
    back: list[int] = []
    while left := peers - sum(front) - sum(back):
        side = back if backward and len(back) < len(front) else front
        width = growth * (1 + sum(side)) - sum(side)
        side.append(left if left <= width + width // 3 else width)  # a small remainder is not worth a step
    return (*front, *reversed(back))
