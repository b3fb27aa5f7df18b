"""The all-to-alls that trade a rank's tokens of all heads for all tokens of its own heads, over a whole mesh.

A mesh has a group for Ulysses and one for the ring, so there is a hop over each. Heads are numbered Ulysses-major:
the first hop then hands each peer one run of heads, which the second divides.
"""

from typing import NamedTuple

from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.messages import Exchange, Field, plan_exchange
from cp_kernels.plan.pieces import Packing
from cp_kernels.plan.runs import Layout, Runs, consecutive, count, with_rows


class SplitField(NamedTuple):
    """A (batch, tokens, heads, dim) tensor."""

    batch: int
    head_bytes: int
    heads: tuple[int, ...]  # how many go to each slot


class Hop(NamedTuple):
    over_ring: bool
    exchange: Exchange
    by_tokens: tuple[tuple[int, int], ...]  # each tensor's (tokens, heads) before the hop towards the heads
    by_heads: tuple[tuple[int, int], ...]  # and after it


def slot_of(rank: int, ring: int, ulysses: int) -> int:
    """A rank's place in the order of the heads."""
    return rank % ulysses * ring + rank // ulysses


@sized_cache(64, 8 << 20, lambda hops, *_: 300 * len(hops[-1].exchange.by_heads.packing.pieces))
def plan_hops(fields: tuple[SplitField, ...], layout: Layout, ulysses: int, rank: int) -> list[Hop]:
    """Towards the heads. The last hop leaves the tokens in the order of their positions."""
    ring = len(layout) // ulysses
    ring_rank, ulysses_rank = divmod(rank, ulysses)
    tokens = _chunks(tuple(map(count, layout)), ulysses)
    heads = [_chunks(field.heads, ring) for field in fields]
    hops = []
    if ulysses > 1:
        hops.append(_hop(False, fields, [tuple(map(sum, each)) for each in heads], tokens[ring_rank], ulysses_rank))
    if ring > 1:
        hops.append(_hop(True, fields, [each[ulysses_rank] for each in heads], tuple(map(sum, tokens)), ring_rank))
    by_tokens, by_heads = hops[-1].exchange
    packing = _by_position(by_heads.packing, tuple(run for runs in layout for run in runs))
    return [*hops[:-1], hops[-1]._replace(exchange=Exchange(by_tokens, by_heads._replace(packing=packing)))]


def _hop(
    over_ring: bool, fields: tuple[SplitField, ...], heads: list[tuple[int, ...]], tokens: tuple[int, ...], rank: int
) -> Hop:
    packed = [Field(field.batch, field.head_bytes, consecutive(own)) for field, own in zip(fields, heads, strict=True)]
    by_tokens = tuple((tokens[rank], sum(own)) for own in heads)
    by_heads = tuple((sum(tokens), own[rank]) for own in heads)
    return Hop(over_ring, plan_exchange(tuple(packed), tokens, rank), by_tokens, by_heads)


def _by_position(packing: Packing, runs: Runs) -> Packing:
    """The records lie in rank order. A piece for each run sorts them as they are unpacked."""
    pieces = tuple(
        piece._replace(token_start=start, token_stop=stop, offset=piece.offset + row * piece.token_stride)
        for piece in packing.pieces
        for (start, stop), row in with_rows(runs)
    )
    return Packing(pieces, packing.size)


def _chunks(values: tuple[int, ...], size: int) -> list[tuple[int, ...]]:
    return [values[first : first + size] for first in range(0, len(values), size)]
