"""A ring's batches of messages: when they are posted, and when they are waited for."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from cp_kernels.blocks.accumulation import rows_of
from cp_kernels.blocks.contract import Keys
from cp_kernels.ops import FusedOps
from cp_kernels.parallel.fetch import KeyFetch
from cp_kernels.parallel.key_gradients import KeyGradients
from cp_kernels.parallel.runner import Inputs
from cp_kernels.parallel.transport import Message, Transfer, Transport
from cp_kernels.plan.schedule import Schedule
from cp_kernels.plan.stages import Batch, Stage, rounds_of

# NCCL cuts a large group into several kernels. Before 2.29.7, ranks that cut at different places can then take their
# peers in different orders, and deadlock. With one message for each peer, there is only one order.
_MOST_SENDS = 32


class RingExchange:
    """One pass's messages. Leaving the context waits for the last of them.

    `parts` are this rank's inputs for each group of heads. Only a backward pass has `gradients`.
    """

    def __init__(
        self,
        transport: Transport | None,
        schedule: Schedule,
        depth: int,
        parts: Sequence[Inputs],
        ops: FusedOps,
        gradients: KeyGradients | None = None,
    ) -> None:
        self._transport, self._steps, self._parts, self._gradients = transport, schedule.steps, parts, gradients
        self._in_flight: deque[tuple[Batch, Transfer]] = deque()
        if transport is not None:
            self._rounds = rounds_of(schedule, len(parts))
            self._fetch = KeyFetch(self._rounds, depth, parts, ops)

    def __enter__(self) -> "RingExchange":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            while self._in_flight and failure is None:
                self._wait_for_oldest()
        finally:
            for _batch, transfer in self._in_flight:
                transfer.abandon()

    def send(self, stage: Stage) -> None:
        """Post the K/V of the stages ahead, and the dK/dV of the stage before."""
        for batch in stage.batches:
            sends: list[Message] = []
            receives: list[Message] = []
            if batch.fetched is not None:
                sends, receives = self._fetch.sends(batch.fetched), self._fetch.receives(batch.fetched)
            if batch.returned is not None and self._gradients is not None:
                if not self._gradients.has_room_for(batch.returned):
                    # All that are on their way come first, so that a sum that they complete takes one pass.
                    while any(posted.returned is not None for posted, _ in self._in_flight):
                        self._wait_for_oldest()
                    self._gradients.make_room()
                sends += self._gradients.sends(batch.returned)
                receives += self._gradients.receives(batch.returned)
            if sends or receives:
                self._post(batch, sends, receives)

    def keys(self, stage: Stage) -> Keys:
        """Return the keys that a stage attends to, without the bias."""
        if stage.round_index is not None:
            return self._fetch.take(stage.round_index)
        own, rows = self._parts[stage.group], self._steps[stage.step].own_rows
        mask = None if own.key_mask is None else rows_of(own.key_mask, *rows, dim=2)
        return Keys(rows_of(own.key, *rows), rows_of(own.value, *rows), mask)

    def wait(self, stage: Stage) -> None:
        """Wait for the next stage's K/V. Later batches stay in flight."""
        if stage.awaits is not None:
            fetched = [batch.fetched for batch, _ in self._in_flight]
            for _ in range(fetched.index(stage.awaits) + 1 if stage.awaits in fetched else 0):
                self._wait_for_oldest()

    def _post(self, batch: Batch, sends: list[Message], receives: list[Message]) -> None:
        assert self._transport is not None
        if self._most_sends(batch) > _MOST_SENDS:
            *earlier, (sends, receives) = _one_for_each_peer(sends, receives)
            for sides in earlier:
                self._in_flight.append((Batch(None, None), self._transport.exchange(*sides)))
        self._in_flight.append((batch, self._transport.exchange(sends, receives)))

    def _most_sends(self, batch: Batch) -> int:
        """Return the most sends that any rank may have in this batch, which is the same number on all."""
        first = self._parts[0]
        fetched, returned = (0 if round_index is None else self._rounds[round_index][1].width for round_index in batch)
        entries = first.key.shape[0] if max(fetched, returned) > 1 else 1
        return entries * (fetched * (2 if first.key_mask is None else 3) + returned * 2)

    def _wait_for_oldest(self) -> None:
        batch = self._in_flight[0][0]
        self._in_flight.popleft()[1].wait()  # and let go of what it sent, before a sum allocates anything
        if batch.returned is not None and self._gradients is not None:
            self._gradients.arrived(batch.returned)


def _one_for_each_peer(sends: list[Message], receives: list[Message]) -> list[tuple[list[Message], list[Message]]]:
    """Split a batch into several. The n-th message between two ranks goes in the n-th batch of both."""
    batches: defaultdict[int, tuple[list[Message], list[Message]]] = defaultdict(lambda: ([], []))
    for side, messages in enumerate((sends, receives)):
        earlier: Counter[int] = Counter()
        for peer, tensor in messages:
            batches[earlier[peer]][side].append((peer, tensor))
            earlier[peer] += 1
    return list(batches.values())
