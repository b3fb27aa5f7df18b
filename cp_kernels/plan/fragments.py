"""Computing many small blocks in a few kernel calls, under a dense mask.

Rectangles that overlap fall into slivers, whose number grows faster than theirs. A call for each would take far longer
than the pairs that it spares.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cp_kernels.plan.block import Block
from cp_kernels.plan.runs import Runs, count, union

_ROWS = 256  # the most queries in one call, which keeps its mask linear in the length
_FEW_CALLS = 32  # so few are left as they are


@dataclass(frozen=True, eq=False)
class Bundle:
    """Some blocks, with all the rows that they have."""

    queries: Runs
    keys: Runs
    blocks: list[Block]


def bundle_small_blocks(blocks: Sequence[Block], call_pairs: int) -> tuple[Sequence[Block], list[Bundle]]:
    """Return the blocks that keep their own calls, and the bundles that hold the others.

    Args:
        blocks: They share no pair.
        call_pairs: The number of pairs that take as long as a kernel call's overhead.
    """
    small = [block for block in blocks if block.pairs < call_pairs]
    if len(small) <= _FEW_CALLS:
        return blocks, []
    by_top: dict[int, list[Block]] = defaultdict(list)
    for block in small:
        for top in range(block.q_start // _ROWS * _ROWS, block.q_stop, _ROWS):
            by_top[top] += filter(None, [block.within(top, top + _ROWS, block.k_start, block.k_stop)])
    bundles = [
        Bundle(union({part[:2] for part in parts}), union({part[2:4] for part in parts}), parts)
        for _, parts in sorted(by_top.items())
    ]
    bundled = sum(call_pairs + count(bundle.queries) * count(bundle.keys) for bundle in bundles)
    if bundled >= sum(call_pairs + block.pairs for block in small):
        return blocks, []
    return [block for block in blocks if block.pairs >= call_pairs], bundles
