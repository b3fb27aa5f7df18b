"""K/V on their way to the ranks that need them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cp_kernels.blocks.accumulation import rows_of
from cp_kernels.blocks.contract import Keys
from cp_kernels.ops import FusedOps
from cp_kernels.parallel.buffers import ReceiveBuffers
from cp_kernels.parallel.payload import Payload, messages, tokens_first
from cp_kernels.parallel.runner import Inputs
from cp_kernels.parallel.transport import Message
from cp_kernels.plan.messages import plan_rows
from cp_kernels.plan.runs import Runs
from cp_kernels.plan.schedule import Step


class KeyFetch:
    """`rounds` are each a group of heads and a step, and `parts` this rank's inputs for each group."""

    def __init__(self, rounds: Sequence[tuple[int, Step]], depth: int, parts: Sequence[Inputs], ops: FusedOps) -> None:
        self._rounds, self._parts, self._ops = rounds, parts, ops
        self._buffers = ReceiveBuffers(parts[0].key, parts[0].value, [step.keys for _, step in rounds], depth + 1)
        self._arriving: dict[int, Keys] = {}  # by round
        self._packed: dict[tuple[int, Runs], Payload] = {}  # the last round's, by group and rows
        # A key mask that all heads share travels with the first group, and is kept by its round there.
        self._shares_mask = len(parts) > 1 and parts[0].key_mask is not None and parts[0].key_mask is parts[1].key_mask
        self._masks: dict[int, Tensor | None] = {}

    def sends(self, round_index: int) -> list[Message]:
        """Return this rank's K/V for its peers. Packed rows are kept for the next round, which often needs the same."""
        group, step = self._rounds[round_index]
        packed = {name: self._packed.get(name) for name in [(group, route.rows) for route in step.targets]}
        self._packed, sends = {}, []
        for route in step.targets:
            name = group, route.rows
            payload = packed[name] = packed[name] or self._dense_rows(group, route.rows)
            sends += messages(step, (route,), payload)
            if round_index + 1 < len(self._rounds):
                self._packed[name] = payload
        return sends

    def receives(self, round_index: int) -> list[Message]:
        group, step = self._rounds[round_index]
        if not step.sources:
            return []
        incoming = self._buffers.take(round_index, self._parts[group].key.shape[2])
        if (own := self._travelling_mask(group)) is not None:
            incoming = incoming._replace(key_mask=own.new_empty((own.shape[0], step.keys, *own.shape[2:])))
        keys = incoming.as_keys()
        if self._shares_mask:
            keys = keys._replace(
                mask=self._masks.setdefault(round_index % (len(self._rounds) // len(self._parts)), keys.mask)
            )
        self._arriving[round_index] = keys
        return messages(step, step.sources, incoming)

    def take(self, round_index: int) -> Keys:
        """Return the keys that have arrived. It keeps no reference to them, so a buffer's last user frees it."""
        return self._arriving.pop(round_index)

    def _travelling_mask(self, group: int) -> Tensor | None:
        mask = self._parts[group].key_mask
        return None if mask is None or (group and self._shares_mask) else tokens_first(mask)

    def _dense_rows(self, group: int, rows: Runs) -> Payload:
        """Return these rows of a group's K/V: as they are if they are dense, and otherwise packed in one launch."""
        part, mask = self._parts[group], self._travelling_mask(group)
        own = [part.key, part.value] if mask is None else [part.key, part.value, mask]
        if len(rows) == 1:
            dense: Sequence[Tensor] = self._ops.dense(*[rows_of(x, *rows[0]) for x in own])
        else:
            packing, extents = plan_rows(tuple((x.shape[0], x.shape[2], x.shape[3] * x.itemsize) for x in own), rows)
            buffer = part.key.new_empty(packing.size, dtype=torch.uint8)
            self._ops.pack(own, packing, buffer)
            dense = [
                buffer[start:stop].view(x.dtype).view(x.shape[0], -1, *x.shape[2:])
                for x, (start, stop) in zip(own, extents, strict=True)
            ]
        return Payload(key=dense[0], value=dense[1], key_mask=None if mask is None else dense[2])
