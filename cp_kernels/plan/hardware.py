"""What the cost model assumes of a rank's device and links. These are round figures; a profile brings measured ones."""

from typing import NamedTuple

_GB = 1e9
_BUDGET_SHARE = 16  # a stage's buffers may take one part in this many of a GPU's memory


class Hardware(NamedTuple):
    """All ranks of a mesh must decide alike, so they take the least of each field."""

    flop_rate: float  # of the block kernel on 16-bit inputs, a second
    fp32_flop_rate: float
    multiprocessors: float
    tile: float  # the queries that one multiprocessor takes at a time
    memory_rate: float  # bytes a second
    ring_rate: float  # bytes a second that a rank sends
    ulysses_rate: float
    latency: float  # seconds, for a batch of messages or an all-to-all
    call_seconds: float  # what one more kernel call takes of the device's time, beyond its work
    message_seconds: float  # and what one more message does
    budget: float  # bytes, for the buffers and partial results of several peers at a time
    backward_share: float = 1  # of `flop_rate`, that a backward reaches in one call
    ring_backward_share: float = 1  # and in the steps of a ring, with its transfers of K/V and dK/dV beside them


# Assumed on gigabit Ethernet. That leads to a few groups of heads, which cost a faster link little.
CPU = Hardware(
    flop_rate=80e9,
    fp32_flop_rate=80e9,
    multiprocessors=1,
    tile=1,
    memory_rate=8 * _GB,
    ring_rate=0.09 * _GB,
    ulysses_rate=0.09 * _GB,
    latency=500e-6,
    call_seconds=1e-3,
    message_seconds=300e-6,
    budget=0,
)

NETWORK_RATE = 50 * _GB  # InfiniBand, with an adapter for each GPU
HOST_RATE = 2 * _GB  # GPU tensors that travel through the host

# By compute capability: a multiprocessor's attention FLOP/s, the memory's rate, and the links' within a node.
_GPUS: dict[tuple[int, int] | None, tuple[float, float, float]] = {
    (8, 0): (1.9e12, 1700 * _GB, 200 * _GB),
    (9, 0): (4.7e12, 3000 * _GB, 300 * _GB),
    (10, 0): (8.5e12, 7000 * _GB, 600 * _GB),
    (10, 3): (8.5e12, 7000 * _GB, 600 * _GB),
}
_OTHER_GPU = (1.2e12, 900 * _GB, 20 * _GB)  # on PCIe


def gpu(capability: tuple[int, int] | None, multiprocessors: int, memory: int) -> Hardware:
    """With all its peers in the same node."""
    flop_rate, memory_rate, link_rate = _GPUS.get(capability, _OTHER_GPU)
    return Hardware(
        flop_rate=flop_rate * multiprocessors,
        fp32_flop_rate=0.2e12 * multiprocessors,
        multiprocessors=multiprocessors,
        tile=128,
        memory_rate=memory_rate,
        ring_rate=link_rate,
        ulysses_rate=link_rate,
        latency=20e-6,
        call_seconds=20e-6,
        message_seconds=2e-6,
        budget=memory // _BUDGET_SHARE,
        backward_share=0.96,  # these two are fitted to the published speeds in `python -m bench scale`
        ring_backward_share=0.86,
    )


H100 = gpu((9, 0), 132, 80 << 30)
