"""Computing a block that is too large for one call of its kernel, in parts of at most `rows` queries and keys."""

from itertools import product

from torch import Tensor

from cp_kernels.blocks.accumulation import RowMerge, RowSum
from cp_kernels.blocks.blockwise import BlockwiseKernel
from cp_kernels.blocks.contract import Merged
from cp_kernels.blocks.inputs import BlockInputs, merged_rows
from cp_kernels.ops import FusedOps
from cp_kernels.plan.block import Block
from cp_kernels.plan.cut import cut
from cp_kernels.plan.runs import depths

_MOST_TERMS = 2  # each is gigabytes


def forward(kernel: BlockwiseKernel, inputs: BlockInputs, rows: int, ops: FusedOps) -> tuple[Tensor, Tensor]:
    parts, query = _parts(inputs.block, rows, kernel.band_rows), inputs.query
    terms = depths(((part.q_start, part.q_stop) for part in parts), inputs.block.queries)
    result = RowMerge(query, (*query.shape[:3], inputs.value.shape[3]), terms, ops, _MOST_TERMS)
    for part in parts:
        result.add(part.q_start, *kernel.forward(inputs.part(part), ops))
    return result.finish()


def backward(
    kernel: BlockwiseKernel, inputs: BlockInputs, merged: Merged, rows: int, ops: FusedOps
) -> tuple[Tensor, Tensor, Tensor]:
    parts = _parts(inputs.block, rows, kernel.band_rows)
    by_query = depths(((part.q_start, part.q_stop) for part in parts), inputs.block.queries)
    by_key = depths(((part.k_start, part.k_stop) for part in parts), inputs.block.keys)
    dq = RowSum(inputs.query, inputs.query.shape, by_query, ops, _MOST_TERMS)
    dk, dv = (RowSum(x, x.shape, by_key, ops, _MOST_TERMS) for x in (inputs.key, inputs.value))
    for part in parts:
        part_dq, part_dk, part_dv = kernel.backward(inputs.part(part), merged_rows(merged, part), ops)
        dq.add(part.q_start, part_dq)
        dk.add(part.k_start, part_dk)
        dv.add(part.k_start, part_dv)
    return dq.finish(), dk.finish(), dv.finish()


def _parts(block: Block, rows: int, band_rows: int) -> list[Block]:
    corners = product(range(0, block.queries, rows), range(0, block.keys, rows))
    return [part for q, k in corners for part in cut(block.within(q, q + rows, k, k + rows), band_rows)]
