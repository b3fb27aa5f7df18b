"""Tensors in the forms that `triton_kernels/attention/memory.py` reads: each a pair of kernel arguments.

The kernels load whole aligned vectors at every length, so that a new length compiles nothing. Whatever cannot be read
so is copied first: one pass over it, where attention makes many.
"""

import math

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cp_kernels.blocks.triton.configs import MAX_TILE
from cp_kernels.ops import FusedOps
from cp_kernels.plan.pieces import ALIGNMENT
from cp_kernels.triton_kernels.attention import memory
from cp_kernels.triton_kernels.opaque import opaque

ALIGN = memory.ALIGN.value
MAX_TOKEN_STRIDE = 2**31 // MAX_TILE  # elements; offsets inside a tile then fit 32 bits

Operand = tuple[object, object]


def readable(tensor: Tensor, vector: int, ops: FusedOps) -> Tensor:
    """A (batch, tokens, heads, dim) tensor whose rows are whole vectors of that many elements."""
    (batches, tokens, heads, _), (batch, token, head, last) = tensor.shape, tensor.stride()
    aligned = last == 1 and not (tensor.data_ptr() % ALIGNMENT or batch % vector or token % vector or head % vector)
    expanded = (batches > 1 and not batch) or (tokens > 1 and not token) or (heads > 1 and not head)  # no descriptor
    return tensor if aligned and not expanded and token < MAX_TOKEN_STRIDE else ops.dense(tensor)[0]


def rows(tensor: Tensor, tile: int, vector: int, descriptors: bool) -> Operand:
    """A `readable` tensor, for `load_rows` to read `tile` rows at a time."""
    (batches, tokens, heads, dim), (batch, token, head, _) = tensor.shape, tensor.stride()
    if descriptors and vector * tensor.itemsize == ALIGNMENT:
        # A dimension of size 1 may have any stride, which a descriptor would refuse.
        strides = [batch if batches > 1 else dim, head if heads > 1 else dim, token if tokens > 1 else dim, 1]
        return TensorDescriptor(
            tensor, [batches, heads, tokens, dim], strides, [1, 1, tile, memory.padded.fn(dim)]
        ), None
    return tensor, opaque((batch // vector, token // vector, head // vector))


def pitch_for(length: int) -> int:
    """The padded length of a line: a tile may start at its last element."""
    return (length // MAX_TILE + 2) * MAX_TILE


def lines(tensor: Tensor | None, tile: int, descriptors: bool) -> Operand:
    """A (lines, pitch) fp32 tensor, for `load_line` to read `tile` elements at a time."""
    if tensor is None:
        return None, None
    count, pitch = tensor.shape
    return (TensorDescriptor(tensor, [count, pitch], [pitch, 1], [1, tile]), None) if descriptors else (tensor, pitch)


def mask_lines(mask: Tensor, heads: int) -> Tensor:
    """A bool or additive key mask as one additive line for each batch entry and head."""
    batches, _, keys = mask.shape
    padded = mask.new_empty(batches, heads, pitch_for(keys), dtype=torch.float32)
    if mask.dtype == torch.bool:
        torch.log(mask.expand(-1, heads, -1), out=padded[..., :keys])  # 0 or -inf, in one launch
    else:
        padded[..., :keys] = mask
    return padded.flatten(0, 1)


def bias_tiles(bias: Tensor) -> Operand:
    """A bias for `load_bias`, in rows of whole grains."""
    queries, keys = bias.shape[2:]
    bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride()[:3])]  # so that a copy expands nothing
    aligned = bias.stride(3) == 1 and not (bias.data_ptr() % ALIGNMENT or math.gcd(keys, *_strides(bias)) % ALIGN)
    grains = -(-keys // ALIGN)
    if not aligned or bias.itemsize not in (2, 4):
        dtype = bias.dtype if bias.itemsize == 2 else torch.float32
        source, bias = bias, bias.new_empty(*bias.shape[:3], grains * ALIGN, dtype=dtype)
        bias[..., :keys] = source
    return bias, opaque((*(stride // ALIGN for stride in _strides(bias)), grains, queries))


def _strides(bias: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(bias.shape[:3], bias.stride()[:3], strict=True)]
