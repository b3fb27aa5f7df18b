"""From a step's blocks to the calls of a kernel that has no table of tiles.

Most take one block at a time, of the shapes that `cut` gives. A variable-length entry takes many, end to end, if they
have one window. Keys that all of a rectangle's queries see may come in any order, so they need not be neighbours.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cp_kernels.plan.block import Block
from cp_kernels.plan.cut import cut
from cp_kernels.plan.expression import UNBOUNDED
from cp_kernels.plan.fragments import Bundle, bundle_small_blocks
from cp_kernels.plan.padding import HIDDEN, MIXED, Chunks
from cp_kernels.plan.runs import Run, Runs, coalesce, count, union
from cp_kernels.plan.schedule import Step

_FILLS_A_GPU = 2**22  # pairs: two such blocks gain less from sharing a call than copying their rows costs
_MOST_COPIES = 2  # a call holds at most this many times the step's queries and keys


class FlashWindow(NamedTuple):
    """As flash attention counts it, from the diagonal through a block's last query and last key."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED

    @staticmethod
    def of(block: Block) -> "FlashWindow":
        """Return a tight block's window. Neither side is negative, since its last query sees its last key."""
        diagonal = block.k_stop - block.q_stop
        return FlashWindow(
            diagonal - block.lower if block.has_lower_edge else UNBOUNDED,
            block.upper - diagonal if block.has_upper_edge else UNBOUNDED,
        )

    def gives(self, block: Block) -> bool:
        """Return whether it leaves just the block's pairs, as it also does by reaching past a small one."""
        diagonal = block.k_stop - block.q_stop
        reach = min(self.left, block.keys - 1), min(self.right, block.queries - 1)
        return reach == (diagonal - block.lower, block.upper - diagonal)


class Varlen(NamedTuple):
    """What a kernel's variable-length entry takes, for each batch row."""

    takes: Callable[[Block, FlashWindow], bool]
    most_sequences: int
    most_rows: int = UNBOUNDED  # queries and keys together
    pads: bool = False  # its memory follows sequences x the most queries of one
    pads_keys: bool = False  # and sequences x the most keys


@dataclass(frozen=True, eq=False)
class Sequences:
    """The blocks of a variable-length call. Each counts from its own corner, and their rows lie end to end."""

    blocks: tuple[Block, ...]
    window: FlashWindow


class Launch(NamedTuple):
    """One kernel call. Its tensors hold these rows of the rank's queries and of the step's keys, which may repeat."""

    queries: Runs
    keys: Runs
    block: Block  # in those tensors; with sequences, the rectangle around them
    masked: bool  # whether it needs the key mask and the bias
    sequences: Sequences | None = None
    bundle: Bundle | None = None  # if only these blocks of its rectangle are visible


def plan_launches(
    step: Step,
    queries: int,
    chunks: Chunks,
    band_rows: int,
    varlen: Varlen | None,
    masked_varlen: Varlen | None,
    call_pairs: int = 0,
) -> list[Launch]:
    """Return the kernel calls of a step. Every pair is in one, unless its key is in a hidden chunk.

    Args:
        queries: The number of the rank's queries.
        chunks: Which keys are padding.
        band_rows: As for `cut`.
        varlen, masked_varlen: The kernel's variable-length entry, without and with a mask.
        call_pairs: As for `bundle_small_blocks`. 0 for a kernel that must not be given a dense mask.
    """
    states, launches = chunks.of_rows(step.positions), []
    for masked, entry in ((False, varlen), (True, masked_varlen)):
        keys = [rows for rows, state in states if state != HIDDEN and (state == MIXED) == masked]
        by_block = [_of_keys(block, keys) for block in step.blocks] if keys else []
        if entry is None:
            apart, bundles = bundle_small_blocks([block for blocks in by_block for block in blocks], call_pairs)
            for bundle in bundles:
                around = _rectangle(count(bundle.queries), count(bundle.keys))
                launches.append(Launch(bundle.queries, bundle.keys, around, masked, bundle=bundle))
            for blocks in [[block] for block in apart] if bundles else by_block:
                launches += _gathered((part for block in blocks for part in cut(block, band_rows)), masked)
        else:
            entry = entry._replace(most_rows=min(entry.most_rows, _MOST_COPIES * (queries + step.keys)))
            launches += _packed([block for blocks in by_block for block in blocks], masked, band_rows, entry, queries)
    return launches


def _of_keys(block: Block, keys: Sequence[Run]) -> list[Block]:
    if keys[0][0] <= block.k_start and block.k_stop <= keys[0][1]:
        return [block]
    return list(filter(None, (block.within(block.q_start, block.q_stop, *rows) for rows in keys)))


def _gathered(blocks: Iterable[Block], masked: bool) -> list[Launch]:
    """Return a launch for each block, and one for all the rectangles that have the same queries."""
    keys_of: dict[Run | Block, list[Run]] = defaultdict(list)
    for block in blocks:
        keys_of[(block.q_start, block.q_stop) if block.is_full else block].append((block.k_start, block.k_stop))
    launches = []
    for name, keys in keys_of.items():
        block = name.at_origin() if isinstance(name, Block) else _rectangle(name[1] - name[0], count(keys))
        launches.append(Launch(((name[0], name[1]),), union(keys) if len(keys) > 1 else (keys[0],), block, masked))
    return launches


def _packed(blocks: Sequence[Block], masked: bool, band_rows: int, entry: Varlen, queries: int) -> list[Launch]:
    def is_taken(block: Block) -> bool:
        is_diagonal = block.lower == block.upper and block.queries > 1  # whose gradients only plain torch cancels
        return (
            not is_diagonal
            and block.queries + block.keys <= entry.most_rows
            and entry.takes(block, FlashWindow.of(block))
        )

    if len(set(map(FlashWindow.of, blocks))) > 3:
        blocks = [part for block in blocks for part in _triangle_apart(block)]
    parts = (part for block in blocks for part in ([block] if is_taken(block) else cut(block, band_rows)))
    launches: list[Launch] = []
    by_window: dict[FlashWindow, list[Launch]] = {}
    # Those with most edges come first, since their windows may suit the small ones too.
    for launch in sorted(_gathered(parts, masked), key=lambda launch: FlashWindow.of(launch.block).count(UNBOUNDED)):
        block = launch.block
        if is_taken(block):
            suitable = (window for window in by_window if window.gives(block) and entry.takes(block, window))
            by_window.setdefault(next(suitable, FlashWindow.of(block)), []).append(launch)
        else:
            launches.append(launch)
    for window, members in by_window.items():
        launches += [_as_one(group, window) for group in _groups(members, entry, queries)]
    return launches


def _triangle_apart(block: Block) -> Iterator[Block]:
    """Split a block with one edge into a rectangle, and a part whose window is 0 on that side."""
    (left, right), (q_start, q_stop, k_start, k_stop, _, _) = FlashWindow.of(block), block
    if left < right == UNBOUNDED:
        halves = (q_start, q_stop, k_start, k_stop - left), (q_start, q_stop, k_stop - left, k_stop)
    elif right < left == UNBOUNDED:
        halves = (q_start, q_stop - right, k_start, k_stop), (q_stop - right, q_stop, k_start, k_stop)
    else:
        yield block
        return
    yield from filter(None, (block.within(*half) for half in halves))


def _groups(members: list[Launch], entry: Varlen, queries: int) -> Iterator[list[Launch]]:
    """As few as the entry's limits allow, each in the order of its rows."""
    if len(members) == 2 and min(member.block.pairs for member in members) >= _FILLS_A_GPU:
        first, second = sorted(members)
        if len(coalesce(first.queries + second.queries)) > 1 or len(coalesce(first.keys + second.keys)) > 1:
            yield from ([first], [second])
            return

    def length(member: Launch) -> int:
        return max(member.block.queries, entry.pads_keys * member.block.keys)

    most_padded = 4 * queries if entry.pads else UNBOUNDED
    is_too_ragged = len(members) * max(map(length, members)) > most_padded
    group: list[Launch] = []
    rows = longest = 0
    for member in sorted(members, key=length, reverse=True) if is_too_ragged else sorted(members):
        size = member.block.queries + member.block.keys
        if (
            len(group) == entry.most_sequences
            or rows + size > entry.most_rows
            or (len(group) + 1) * longest > most_padded
        ):
            yield sorted(group)
            group, rows, longest = [], 0, 0
        group.append(member)
        rows, longest = rows + size, max(longest, length(member))
    yield sorted(group)


def _as_one(group: Sequence[Launch], window: FlashWindow) -> Launch:
    block = group[0].block
    if len(group) == 1 and (block.is_full or block.is_causal):
        return group[0]
    queries = coalesce(run for member in group for run in member.queries)
    keys = coalesce(run for member in group for run in member.keys)
    sequences = Sequences(tuple(member.block for member in group), window)
    return Launch(queries, keys, _rectangle(count(queries), count(keys)), group[0].masked, sequences)


def _rectangle(queries: int, keys: int) -> Block:
    return Block(0, queries, 0, keys, 1 - queries, keys - 1)
