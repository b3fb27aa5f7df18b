"""What a choice costs: the work of a set of queries, and the mesh for a model."""

from cp_kernels.plan.mask import Mask
from cp_kernels.plan.runs import Runs

_TOLERATED_IDLE = 1.15  # the busiest Ulysses rank's heads over the mean


def work(queries: Runs, length: int, mask: Mask) -> int:
    """The number of visible pairs between these queries and all `length` keys."""
    segments = mask.segments(queries)
    bounds = {document: (mask.documents[document - 1], min(mask.documents[document], length)) for document in segments}
    keys = {document: [(start, stop, start)] for document, (start, stop) in bounds.items()}
    return sum(block.pairs for block in mask.blocks(segments, keys))


def choose_degrees(world: int, heads: int, kv_heads: int, ranks_per_node: int) -> tuple[int, int]:
    """(ring, ulysses). Ulysses sends less than a ring and needs no merge, so it gets as many ranks as it can use.

    It stays within a node, whose links carry an all-to-all well, and stops where ranks would idle for want of heads
    or would each need a copy of the same K/V head.
    """

    def suits(ulysses: int) -> bool:
        busiest = -(-heads // ulysses)
        fits = world % ulysses == 0 and ranks_per_node % ulysses == 0
        return fits and ulysses <= kv_heads and busiest * ulysses <= _TOLERATED_IDLE * heads

    ulysses = max(filter(suits, range(1, world + 1)))
    return world // ulysses, ulysses
