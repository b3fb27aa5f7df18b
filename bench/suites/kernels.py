"""Merge, accumulate, pack and unpack in every `ops`, beside eager torch, `torch.compile` and a plain copy."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from bench.problem import require_close
from bench.race import Contender, Trial, Unavailable, race
from bench.results import Row, Table
from bench.settings import Settings, dtype_name
from cp_kernels.ops import NAMES, FusedOps, select_ops, why_not
from cp_kernels.plan.messages import Field, plan_exchange
from cp_kernels.plan.pieces import Packing
from cp_kernels.plan.runs import consecutive

_ULYSSES_RANKS = 4
_NOTES = [
    "merge and accumulate update an fp32 total with one block. pack and unpack move Q, K and V between their tensors "
    f"and an all-to-all buffer for {_ULYSSES_RANKS} ranks.",
    "merge 3 and accumulate 8 turn that many blocks into one of the same dtype. Pairwise does so two terms at a time, "
    "through an fp32 total.",
    "GB/s counts the bytes that must be read and written. The copy reads and writes as many.",
    "The eager merge is the sigmoid formula of diffusers and torch. The compiled one is that formula in place. "
    "For three blocks, both weight them by a softmax of the lses.",
]

Launch = Callable[[], Sequence[Tensor]]  # returns its results


class Operation(NamedTuple):
    """Each form makes its own outputs when called, since some forms update them in place."""

    moved_bytes: int
    right: Sequence[Tensor]
    fused: Callable[[FusedOps], Launch]
    eager: Callable[[], Launch]
    compiled: Callable[[], Launch]
    pairwise: Callable[[FusedOps], Launch] | None = None


def run(settings: Settings) -> Iterator[Table]:
    # A GPU's tensors are each larger than its L2 cache, and take longer to move than a kernel takes to launch.
    shape = (1, settings.tokens or (32768 if settings.on_gpu else 1024), settings.heads or 24, 128)
    if shape[2] % _ULYSSES_RANKS:
        raise ValueError(f"--heads is {shape[2]}; the kernels suite needs a multiple of {_ULYSSES_RANKS}")
    dtype = settings.dtype or torch.bfloat16
    torch.manual_seed(0)
    blocks = [torch.randn(shape, dtype=dtype, device=settings.device) for _ in range(3)]
    operations = {
        "merge": _merge,
        "merge 3": _merge_three,
        "accumulate": _accumulate,
        "accumulate 8": _accumulate_eight,
        "pack": _pack,
        "unpack": _unpack,
    }
    rows = [row for name, make in operations.items() for row in _rows(name, make(blocks), settings)]
    yield Table("kernels", f"Fused kernels: {shape}, {dtype_name(dtype)}", rows, _NOTES, plotted="GB/s")


def _rows(case: str, operation: Operation, settings: Settings) -> Iterator[Row]:
    def error(result: Tensor, right: Tensor) -> float:
        # A sum that is rounded to 16 bits may differ from the right one in its last bit.
        return require_close(case, result, right, right.dtype if operation.pairwise else torch.float32)

    def checked(form: Callable[[], Launch]) -> Trial:
        call = form()
        return Trial(call, lambda: max(map(error, call(), operation.right)))

    def with_ops(form: Callable[[FusedOps], Launch], name: str) -> Trial:
        if reason := why_not(name, settings.device):
            raise Unavailable(reason)
        return checked(partial(form, select_ops(name, settings.device)))

    entries: dict[str, Contender] = {f"ops={name}": partial(with_ops, operation.fused, name) for name in NAMES}
    if operation.pairwise:
        entries |= {f"ops={name}, pairwise": partial(with_ops, operation.pairwise, name) for name in NAMES}
    entries["eager"] = partial(checked, operation.eager)
    entries["torch.compile"] = partial(checked, operation.compiled)
    entries["copy"] = partial(_copy, operation.moved_bytes // 2, settings.device)
    outcomes = race(case, entries, settings)
    for name, outcome in outcomes.items():
        derived = {
            "GB/s": operation.moved_bytes / outcome.seconds / 1e9,
            "% of copy": 100 * outcomes["copy"].time_over(outcome),
            "speed / eager": outcomes["eager"].time_over(outcome),
            "speed / compile": outcomes["torch.compile"].time_over(outcome),
        }
        yield outcome.row(case, name, derived)


def _copy(size: int, device: torch.device) -> Trial:
    source = torch.randn(size // 4, device=device)
    run = partial(torch.empty_like(source).copy_, source)
    return Trial(run, lambda: require_close("copy", run(), source, torch.float32))


def _compile(function: Callable[..., Sequence[Tensor]], *arguments: object) -> Launch:
    return partial(torch.compile(function, fullgraph=True, dynamic=False), *arguments)


def _then(call: Callable[[], None], *results: Tensor) -> Launch:
    def run() -> Sequence[Tensor]:
        call()
        return results

    return run


def _merge(blocks: Sequence[Tensor]) -> Operation:
    total, block = blocks[0].float(), blocks[1]
    batch, tokens, heads, _ = block.shape
    # Block kernels give lse with the tokens last.
    lse, block_lse = (torch.randn(batch, heads, tokens, device=block.device).mT for _ in range(2))
    right_lse = torch.logaddexp(lse, block_lse)
    right = total * (lse - right_lse).exp()[..., None] + block * (block_lse - right_lse).exp()[..., None]

    def fused(ops: FusedOps) -> Launch:
        out, new_lse = total.clone(), torch.empty_like(lse)
        return _then(partial(ops.merge, (out, block), (lse, block_lse), out, new_lse), out, new_lse)

    return Operation(
        2 * total.nbytes + block.nbytes + 3 * lse.nbytes,
        (right, right_lse),
        fused,
        lambda: partial(_sigmoid_merge, total, lse, block, block_lse),
        lambda: _compile(_sigmoid_merge_in_place, total.clone(), lse, block, block_lse),
    )


def _sigmoid_merge(out: Tensor, lse: Tensor, block: Tensor, block_lse: Tensor) -> tuple[Tensor, Tensor]:
    weight = torch.sigmoid(block_lse - lse)[..., None]
    return out - weight * (out - block.float()), lse - logsigmoid(lse - block_lse)


def _sigmoid_merge_in_place(out: Tensor, lse: Tensor, block: Tensor, block_lse: Tensor) -> tuple[Tensor, Tensor]:
    new_out, new_lse = _sigmoid_merge(out, lse, block, block_lse)
    return out.copy_(new_out), new_lse


def _merge_three(blocks: Sequence[Tensor]) -> Operation:
    batch, tokens, heads, _ = blocks[0].shape
    lses = [torch.randn(batch, heads, tokens, device=block.device).mT for block in blocks]

    def fused(ops: FusedOps) -> Launch:
        out, lse = torch.zeros_like(blocks[0]), torch.zeros_like(lses[0])
        return _then(partial(ops.merge, blocks, lses, out, lse), out, lse)

    def pairwise(ops: FusedOps) -> Launch:
        out, lse = torch.zeros_like(blocks[0]), torch.zeros_like(lses[0])
        total, total_lse = torch.empty_like(out, dtype=torch.float32), torch.empty_like(lse)

        def merge() -> None:
            ops.merge(blocks[:2], lses[:2], total, total_lse)
            ops.merge((total, blocks[2]), (total_lse, lses[2]), out, lse)

        return _then(merge, out, lse)

    return Operation(
        4 * (blocks[0].nbytes + lses[0].nbytes),
        _softmax_merge(blocks, lses),
        fused,
        lambda: partial(_softmax_merge, blocks, lses),
        lambda: _compile(_softmax_merge, blocks, lses),
        pairwise,
    )


def _softmax_merge(blocks: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    stacked = torch.stack(tuple(lses))
    weights = stacked.softmax(0)[..., None]
    total = blocks[0] * weights[0]
    for i in range(1, len(blocks)):
        total.addcmul_(blocks[i], weights[i])
    return total.to(blocks[0].dtype), stacked.logsumexp(0)


def _accumulate(blocks: Sequence[Tensor]) -> Operation:
    total, block = blocks[0].float(), blocks[1]

    def fused(ops: FusedOps) -> Launch:
        result = total.clone()
        return _then(partial(ops.accumulate, (result, block), result), result)

    def add(result: Tensor, block: Tensor) -> list[Tensor]:
        return [result.add_(block)]

    return Operation(
        2 * total.nbytes + block.nbytes,
        [total + block.float()],
        fused,
        lambda: partial(add, total.clone(), block),
        lambda: _compile(add, total.clone(), block),
    )


def _accumulate_eight(blocks: Sequence[Tensor]) -> Operation:
    terms = [*blocks, *(torch.randn_like(blocks[0]) for _ in range(8 - len(blocks)))]

    def fused(ops: FusedOps) -> Launch:
        result = torch.zeros_like(terms[0])
        return _then(partial(ops.accumulate, terms, result), result)

    def pairwise(ops: FusedOps) -> Launch:
        result, total = torch.zeros_like(terms[0]), torch.empty_like(terms[0], dtype=torch.float32)

        def add() -> None:
            ops.accumulate(terms[:2], total)
            for term in terms[2:-1]:
                ops.accumulate((total, term), total)
            ops.accumulate((total, terms[-1]), result)

        return _then(add, result)

    return Operation(
        9 * terms[0].nbytes, _sum(terms), fused, lambda: partial(_sum, terms), lambda: _compile(_sum, terms), pairwise
    )


def _sum(terms: Sequence[Tensor]) -> list[Tensor]:
    total = terms[0].to(torch.float32, copy=True)
    for term in terms[1:]:
        total.add_(term)
    return [total.to(terms[0].dtype)]


def _pack(blocks: Sequence[Tensor]) -> Operation:
    (right,), packing = _to_records(*blocks), _packing(blocks)

    def fused(ops: FusedOps) -> Launch:
        records = torch.zeros_like(right)
        return _then(partial(ops.pack, blocks, packing, records.view(-1).view(torch.uint8)), records)

    return Operation(
        2 * right.nbytes, [right], fused, lambda: partial(_to_records, *blocks), lambda: _compile(_to_records, *blocks)
    )


def _unpack(blocks: Sequence[Tensor]) -> Operation:
    (records,), packing = _to_records(*blocks), _packing(blocks)

    def fused(ops: FusedOps) -> Launch:
        targets = [torch.zeros_like(x) for x in blocks]
        return _then(partial(ops.unpack, records.view(-1).view(torch.uint8), packing, targets), *targets)

    return Operation(
        2 * records.nbytes,
        blocks,
        fused,
        lambda: partial(_from_records, records),
        lambda: _compile(_from_records, records),
    )


def _packing(tensors: Sequence[Tensor]) -> Packing:
    batch, tokens, heads, dim = tensors[0].shape
    field = Field(batch, dim * tensors[0].element_size(), consecutive([heads // _ULYSSES_RANKS] * _ULYSSES_RANKS))
    return plan_exchange((field,) * len(tensors), (tokens,) * _ULYSSES_RANKS, 0).by_tokens.packing


def _to_records(*tensors: Tensor) -> list[Tensor]:
    """(batch, tokens, heads, dim) tensors as one (rank, tokens, tensor, batch, that rank's heads, dim)."""
    return [torch.stack([x.unflatten(2, (_ULYSSES_RANKS, -1)).permute(2, 1, 0, 3, 4) for x in tensors], dim=2)]


def _from_records(records: Tensor) -> list[Tensor]:
    return [x.permute(2, 1, 0, 3, 4).contiguous().flatten(2, 3) for x in records.unbind(2)]
