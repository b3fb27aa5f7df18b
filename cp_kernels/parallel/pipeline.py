"""Ulysses' groups of heads on their way in and out, so that sending overlaps computing."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from cp_kernels.parallel.payload import Payload
from cp_kernels.parallel.records import Records, Unpack


def arriving(groups: Sequence[Records], buffers: Sequence[Tensor] = ()) -> Iterator[Payload]:
    """Each group's payload, in its buffer or a new one. The next leaves once this one is in, so they never compete."""

    def send(index: int) -> Callable[[], Payload]:
        records = groups[index]
        buffer = buffers[index] if buffers else records.empty_bytes(records.size)
        transfers = records.to_heads(buffer)

        def wait() -> Payload:
            while transfers:
                transfers.pop(0).wait()  # and let go of its send buffer
            return records.views(buffer)

        return wait

    wait = send(0)
    for following in range(1, len(groups)):
        payload, wait = wait(), send(following)
        yield payload
    payload = wait()
    yield payload


class PendingOutputs:
    """The groups' results on their way out. Each is unpacked once the next is sent, so two at most hold buffers."""

    def __init__(self, make_targets: Callable[[], Payload]) -> None:
        self._make_targets = make_targets  # called only when the first group has arrived
        self._targets: Payload | None = None
        self._in_flight: Unpack | None = None

    def add(self, unpack: Unpack) -> None:
        if self._in_flight is not None:
            self.finish()
        self._in_flight = unpack

    def finish(self) -> Payload:
        assert self._in_flight is not None
        self._targets = self._targets or self._make_targets()
        self._in_flight(self._targets)
        return self._targets
