"""Asking the ranks what a tensor holds, where `models.py` cannot say: under a user's plan or attention processor.

A finding is kept under facts that all ranks share, so all of them ask again, or none does. One that rests
on the ranks' values being the same is never reused: on a warm-up's zeros, shards are the same too.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from cp_kernels.integrations.diffusers.call import Context, ModelCall
from cp_kernels.integrations.diffusers.models import Route
from cp_kernels.integrations.diffusers.tokens import LocalTokens
from cp_kernels.parallel import transport

_MOST_FINDINGS = 16384
MOST_JOINED = 3  # sequences in one attention
_SAME = 0.02  # whole tensors differ between the ranks by rounding, and shards by about their own size


@torch.compiler.disable
def attention_tokens(
    context: Context, call: ModelCall, place: str, query: Tensor, key: Tensor, expected: Route
) -> tuple[LocalTokens | None, LocalTokens | None]:
    """What the queries and the keys are made of. None means whole."""

    def ask() -> tuple[tuple[LocalTokens | None, LocalTokens | None], bool]:
        query_rows, key_rows = _rows_by_rank(context, query, 1), _rows_by_rank(context, key, 1)
        queries = _explain(context, call, place, query_rows, expected.queries, MOST_JOINED)
        keys = _explain(context, call, place, key_rows, expected.keys, MOST_JOINED)
        first_same, last_same, sum_same = _same_on_all_ranks(context, key)
        looks_whole = len(set(key_rows)) == 1 and first_same and last_same and sum_same
        if keys is None and looks_whole:
            return (None, None), False
        # A whole text as long as a shard of the image passes for a second image, but its keys give it away.
        repeats = keys is not None and not keys.ordered and len(set(keys.lengths)) < len(keys.lengths)
        if keys is None or (repeats and first_same != last_same):
            raise _unexplained(call, f"the keys of {place}", key_rows)
        if queries is None and len(set(query_rows)) > 1:
            raise _unexplained(call, f"the queries of {place}", query_rows)
        # Whole tensors can be as long as a share. Taking them for one is exact, since repeating all keys equally
        # changes no softmax, as long as nothing relies on their positions and no query is dropped as a stand-in.
        found = None if max(query_rows) == 1 else queries, replace(keys, ordered=False) if looks_whole else keys
        return found, not (looks_whole or (repeats and first_same))

    return _remembered(context, call, place, ask)


@torch.compiler.disable
def gathered_tokens(context: Context, call: ModelCall, place: str, x: Tensor, dim: int) -> LocalTokens:
    def ask() -> tuple[LocalTokens, bool]:
        rows = _rows_by_rank(context, x, dim)
        tokens = _explain(context, call, place, rows, (context.plan.known.output,), most_joined=1)
        if tokens is None:
            raise _unexplained(call, f"the outputs of {place}", rows)
        return tokens, True

    return _remembered(context, call, f"{place} output", ask)


@torch.compiler.disable
def missed_other_ranks(
    context: Context, call: ModelCall, place: str, sources: dict[str, Tensor], is_split: bool, made_keys: bool
) -> bool:
    """Whether an attention module made its keys from shards, yet has not handed them to the backend."""
    if place in call.visits or (not made_keys and _key(call, place, 0) in context.findings):  # a cache skipped it
        return False

    def is_shard(name: str, x: Tensor) -> bool:
        rows = _rows_by_rank(context, x, 1)
        if len(set(rows)) > 1 or (name in call.lengths and context.tokens(call, (name,)).rows(0) == rows[0]):
            return True
        return not all(_same_on_all_ranks(context, x))

    def ask() -> tuple[bool, bool]:
        found = any(map(is_shard, sources, sources.values()))
        return found, found

    return is_split or _remembered(context, call, f"{place} input", ask)


def _remembered(context: Context, call: ModelCall, place: str, ask: Callable[[], tuple[Any, bool]]) -> Any:
    """`ask` gives a finding, and whether it holds for any values."""
    visit = call.visits.get(place, 0)
    call.visits[place] = visit + 1
    key = _key(call, place, visit)
    finding, is_final = context.findings.get(key, (None, False))
    if not is_final:
        if key not in context.findings and len(context.findings) == _MOST_FINDINGS:
            del context.findings[next(iter(context.findings))]
        finding, _ = context.findings[key] = ask()
    return finding


def _key(call: ModelCall, place: str, visit: int) -> tuple[Any, ...]:
    return place, visit, call.shapes, tuple(call.lengths.items())


def _explain(
    context: Context, call: ModelCall, place: str, rows: list[int], expected: tuple[str, ...], most_joined: int
) -> LocalTokens | None:
    """The split sequences whose shares add up to `rows` on every rank."""

    def fits(names: tuple[str, ...]) -> bool:
        tokens = context.tokens(call, names)
        return all(tokens.rows(rank) == count for rank, count in enumerate(rows))

    if expected and all(name in call.lengths for name in expected) and fits(expected):
        return context.tokens(call, expected)
    choices = (names for count in range(1, most_joined + 1) for names in combinations(call.lengths, count))
    found = list(dict.fromkeys(context.tokens(call, names).lengths for names in choices if fits(names)))
    if not found:
        return None
    grid = context.parallelism.layer_grid
    ordered = len(found) == 1 and len(found[0]) == 1
    if not ordered and any(length < grid.world for lengths in found for length in lengths):
        raise ValueError(
            f"{place} may hold a sequence with fewer tokens than the {grid.world} ranks ({call.lengths}), "
            "and this cp_plan does not say where. Pad that sequence, or use fewer ranks"
        )
    return LocalTokens(found[0], grid, ordered)


def _rows_by_rank(context: Context, x: Tensor, dim: int) -> list[int]:
    return (
        transport.all_gather(torch.tensor([x.shape[dim]], device=x.device), context.parallelism.grid).flatten().tolist()
    )


def _same_on_all_ranks(context: Context, x: Tensor) -> list[bool]:
    """For the first token, the last token and the sum of all."""
    parts = x[:, :1], x[:, -1:], x
    samples = torch.stack([part.detach().sum((0, 1), dtype=torch.float32).flatten() for part in parts])
    by_rank = transport.all_gather(samples, context.parallelism.grid)  # (ranks, 3, features)
    return ((by_rank - by_rank[0]).norm(dim=2) <= _SAME * by_rank[0].norm(dim=1)).all(0).tolist()


def _unexplained(call: ModelCall, what: str, rows: list[int]) -> ValueError:
    return ValueError(
        f"{what} have {rows} tokens on the ranks, which are not shares of what the cp_plan split ({call.lengths}). "
        "Split every sequence that joins them, and gather only a split one"
    )
