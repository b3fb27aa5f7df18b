"""The cost model: the time and the memory that a schedule takes on given hardware.

It walks the stages that the ring loop runs. A rank has one device, and one link that carries its batches in order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cp_kernels.plan.hardware import Hardware
from cp_kernels.plan.heads import HeadAssignment, Heads, first_uses, last_uses
from cp_kernels.plan.runs import count, shares
from cp_kernels.plan.schedule import Schedule, Step
from cp_kernels.plan.stages import Staging, stages


class Sizes(NamedTuple):
    """A call's sizes, tokens aside."""

    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    itemsize: int

    def with_heads(self, heads: Heads) -> "Sizes":
        return self._replace(heads=count([heads.query]), kv_heads=count([heads.kv]))

    @property
    def query_bytes(self) -> int:
        """Of one token, as are the next two."""
        return self.batch * self.heads * self.head_dim * self.itemsize

    @property
    def out_bytes(self) -> int:
        return self.batch * self.heads * self.value_dim * self.itemsize

    @property
    def key_value_bytes(self) -> int:
        return self.batch * self.kv_heads * (self.head_dim + self.value_dim) * self.itemsize


@dataclass(frozen=True)
class CostModel:
    hardware: Hardware
    backward: bool = False
    longest_tile: float = 1  # over the mean, where unmasked blocks stand for masked ones

    def pair_seconds(self, sizes: Sizes) -> float:
        """Return the device's seconds for one head's (query, key) pair. Backward has five products, forward two."""
        rate = self.hardware.fp32_flop_rate if sizes.itemsize == 4 else self.hardware.flop_rate
        return (5 if self.backward else 2) * (sizes.head_dim + sizes.value_dim) / rate

    def ring_seconds(self, schedule: Schedule, staging: Staging, sizes: Sizes) -> float:
        hardware, remote = self.hardware, [step for step in schedule.steps if step.width]
        groups = _head_groups(sizes, staging)
        share = 1 if not self.backward else hardware.ring_backward_share if remote else hardware.backward_share
        computing = {each: [self._step_seconds(step, each, share) for step in schedule.steps] for each in set(groups)}
        sending = {group: [self._message_seconds(step, group) for step in remote] for group in set(groups)}
        by_round = [seconds for group in groups for seconds in sending[group]]

        clock, link, arrivals = 0.0, 0.0, {}
        for group, its_stages in zip(groups, stages(staging, self.backward), strict=True):
            for stage in its_stages:
                for batch in stage.batches:
                    link = max(link, clock) + sum(
                        by_round[round_index] for round_index in batch if round_index is not None
                    )
                    arrivals[batch.fetched] = link
                clock += computing[group][stage.step]
                if stage.awaits is not None:
                    clock = max(clock, arrivals[stage.awaits])
        posting = _messages(schedule, sizes) * len(groups) * (1 + self.backward) * hardware.message_seconds
        return max(clock, link) + posting + self._moved_bytes(schedule, staging, sizes) / hardware.memory_rate

    def ring_bytes(self, schedule: Schedule, staging: Staging, sizes: Sizes) -> int:
        """Return a bound on the buffers and the partial results that a ring holds at a time, beyond its results."""
        group, groups = _head_groups(sizes, staging)[0], staging.head_groups
        remote = [step for step in schedule.steps if step.width] * groups
        rows = _buffer_rows([step.keys for step in remote], staging.depth + 1)
        rows += _buffer_rows([step.sent_keys for step in remote], staging.depth)
        partial = group.query_bytes if self.backward else group.out_bytes
        fp32_copies = 4 // sizes.itemsize if len(schedule.steps) > 1 else 0
        if self.backward:  # as many rows of dK/dV travel the other way; and this rank's own, with their totals
            rows = 2 * rows + schedule.own_keys * (1 + fp32_copies)
        partials = min(len(schedule.steps), schedule.most_terms) + fp32_copies
        return rows * group.key_value_bytes + schedule.queries * partials * partial

    def ulysses_seconds(
        self, assignment: HeadAssignment, queries: int, keys: int, sizes: Sizes, attend: Callable[[Sizes], float]
    ) -> float:
        """Return the seconds of the first rank, which has the most heads, for that many gathered queries and keys.

        While a group of heads computes, the next is on its way in and the one before on its way out.
        """
        hardware, ranks = self.hardware, len(assignment[0])
        travelling = last_uses(assignment) if self.backward else first_uses(assignment)
        groups = [sizes.with_heads(group[0]) for group in travelling]
        inputs = [queries * group.query_bytes + keys * group.key_value_bytes for group in groups]
        outputs = [queries * group.out_bytes for group in groups]
        inward, outward = (
            [hardware.latency + size * (1 - 1 / ranks) / hardware.ulysses_rate for size in side]
            for side in ((outputs, inputs) if self.backward else (inputs, outputs))
        )
        clock, arrived, link = 0.0, inward[0], inward[0]
        for index, group in enumerate(assignment):
            clock = max(clock, arrived)
            arrived = link = max(link, clock) + sum(inward[index + 1 : index + 2])
            clock += attend(sizes.with_heads(group[0])) if count([group[0].query]) else 0
            link = max(link, clock) + outward[index]
        posting = 2 * len(assignment) * hardware.message_seconds
        # Each byte is read and written twice: when it is packed or unpacked, and when it is sent.
        return link + posting + 4 * (sum(inputs) + sum(outputs)) / hardware.memory_rate

    def ulysses_bytes(self, assignment: HeadAssignment, queries: int, keys: int, sizes: Sizes) -> int:
        """Return a bound on what is saved for backward, and on two groups' send and receive buffers."""
        groups = [sizes.with_heads(group[0]) for group in first_uses(assignment)]
        each = [queries * (group.query_bytes + group.out_bytes) + keys * group.key_value_bytes for group in groups]
        return sum(each) + 2 * sum(each[:2])

    def _step_seconds(self, step: Step, sizes: Sizes, share: float) -> float:
        """As one launch, at that share of the rate. On documents a vendor's kernel may take more launches."""
        if not step.blocks:
            return 0.0
        hardware, pairs = self.hardware, sum(block.pairs for block in step.blocks)
        queries = max(block.q_stop for block in step.blocks) - min(block.q_start for block in step.blocks)
        rows, columns = (step.keys, queries) if self.backward else (queries, step.keys)  # a tile has some of the rows
        tiles = sizes.batch * sizes.heads * math.ceil(rows / hardware.tile) / hardware.multiprocessors
        longest = max(self.longest_tile, min(rows * columns / pairs, 2))
        # Equal tiles finish in whole waves. Short ones fill the end of a call, but it lasts as long as its longest.
        waves = math.ceil(tiles) if longest == 1 else max(tiles, longest)
        wave_pairs = hardware.multiprocessors * hardware.tile * pairs / rows
        return hardware.call_seconds + waves * wave_pairs * self.pair_seconds(sizes) / share

    def _message_seconds(self, step: Step, sizes: Sizes) -> float:
        """Return the seconds to send a step's K/V, or their gradients."""
        if not (step.sources or step.targets):
            return 0.0
        size = max(step.keys, step.sent_keys) * sizes.key_value_bytes
        return self.hardware.latency + size / self.hardware.ring_rate

    def _moved_bytes(self, schedule: Schedule, staging: Staging, sizes: Sizes) -> float:
        """Return the bytes read and written outside the block kernel: messages, merges, sums, and joining heads."""
        steps = [step for step in schedule.steps if step.blocks]
        own = schedule.own_keys * sizes.key_value_bytes
        results = schedule.queries * (sizes.query_bytes if self.backward else sizes.out_bytes)
        moved = _summing_passes(len(steps), schedule.most_terms, sizes.itemsize) * results
        messages = sum(step.keys + step.sent_keys for step in schedule.steps if step.width) * sizes.key_value_bytes
        if self.backward:
            terms = 1 + sum(len(step.targets) for step in schedule.steps)
            moved += _summing_passes(terms, schedule.most_terms, sizes.itemsize) * own
        if staging.head_groups > 1:
            moved += 2 * results + (4 if self.backward else 2) * own
        return moved + (2 if self.backward else 1) * messages


def _head_groups(sizes: Sizes, staging: Staging) -> list[Sizes]:
    per_kv = sizes.heads // sizes.kv_heads
    return [sizes._replace(heads=n * per_kv, kv_heads=n) for n in shares(sizes.kv_heads, staging.head_groups)]


def _messages(schedule: Schedule, sizes: Sizes) -> int:
    """Return the number of sends and receives for one group's K and V."""
    routes = (len(step.sources + step.targets) * (sizes.batch if step.width > 1 else 1) for step in schedule.steps)
    return 2 * sum(routes)


def _buffer_rows(rows: list[int], buffers: int) -> int:
    """Return the total rows of `buffers` buffers, where message i, of `rows[i]` rows, goes to buffer i % buffers."""
    return sum(max(rows[first::buffers], default=0) for first in range(buffers))


def _summing_passes(terms: int, at_once: int, itemsize: int) -> float:
    """Return the bytes moved to add up some terms, over those of one. Between launches the total is in fp32."""
    launches = math.ceil((terms - 1) / (at_once - 1))
    return terms + 1 + (launches - 1) * 2 * 4 / itemsize if terms > 1 else 0
