"""Tensors in the forms that `triton_kernels/attention/memory.py` reads: each a source and its strides.

The kernels load whole aligned vectors at every length, so that a new length compiles nothing. Whatever cannot be read
so is copied first: one pass over it, where attention makes many.
"""

import math

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cp_kernels.blocks.triton.configs import MAX_BLOCK_MN
from cp_kernels.ops import FusedOps
from cp_kernels.plan.pieces import ALIGNMENT
from cp_kernels.triton_kernels.attention import memory
from cp_kernels.triton_kernels.opaque import opaque

ALIGN = memory.ALIGN.value
MAX_TOKEN_STRIDE = 2**31 // MAX_BLOCK_MN  # elements; offsets within one load then fit 32 bits

Operand = tuple[object, object]


def readable(tensor: Tensor, vector: int, ops: FusedOps) -> Tensor:
    """A (batch, tokens, heads, dim) tensor whose rows are whole vectors of that many elements."""
    (batches, tokens, heads, _), (batch, token, head, last) = tensor.shape, tensor.stride()
    aligned = last == 1 and not (tensor.data_ptr() % ALIGNMENT or batch % vector or token % vector or head % vector)
    expanded = (batches > 1 and not batch) or (tokens > 1 and not token) or (heads > 1 and not head)  # no descriptor
    return tensor if aligned and not expanded and token < MAX_TOKEN_STRIDE else ops.dense(tensor)[0]


def for_load_rows(tensor: Tensor, block: int, vector: int, descriptors: bool) -> Operand:
    """A `readable` tensor, for `load_rows` to read `block` rows at a time."""
    (batches, tokens, heads, dim), (batch, token, head, _) = tensor.shape, tensor.stride()
    if descriptors and vector * tensor.itemsize == ALIGNMENT:
        # A dimension of size 1 may have any stride, which a descriptor would refuse.
        strides = [batch if batches > 1 else dim, head if heads > 1 else dim, token if tokens > 1 else dim, 1]
        block_shape = [1, 1, block, memory.padded.fn(dim)]
        return TensorDescriptor(tensor, [batches, heads, tokens, dim], strides, block_shape), None
    return tensor, opaque((batch // vector, token // vector, head // vector))


def padded_length(length: int) -> int:
    """The length to allocate for a row that `load_slice` reads: a slice may start at its last element."""
    return (length // MAX_BLOCK_MN + 2) * MAX_BLOCK_MN


def for_load_slice(matrix: Tensor | None, block: int, descriptors: bool) -> Operand:
    """A contiguous 32-bit matrix with rows of a `padded_length`, for `load_slice` to read `block` at a time."""
    if matrix is None:
        return None, None
    rows, stride = matrix.shape
    if descriptors:
        return TensorDescriptor(matrix, [rows, stride], [stride, 1], [1, block]), None
    return matrix, stride


def key_mask_matrix(mask: Tensor, heads: int) -> Tensor:
    """A bool or additive key mask as a matrix with one additive row for each batch entry and head."""
    batches, _, keys = mask.shape
    padded = mask.new_empty(batches, heads, padded_length(keys), dtype=torch.float32)
    if mask.dtype == torch.bool:
        torch.log(mask.expand(-1, heads, -1), out=padded[..., :keys])  # 0 or -inf, in one launch
    else:
        padded[..., :keys] = mask
    return padded.flatten(0, 1)


def for_load_bias(bias: Tensor) -> Operand:
    """A bias for `load_bias`, in rows whose length and strides are multiples of ALIGN."""
    queries, keys = bias.shape[2:]
    bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride()[:3])]  # so that a copy expands nothing
    aligned = bias.stride(3) == 1 and not (bias.data_ptr() % ALIGNMENT or math.gcd(keys, *_strides(bias)) % ALIGN)
    row_length = -(-keys // ALIGN)  # in units of ALIGN
    if not aligned or bias.itemsize not in (2, 4):
        dtype = bias.dtype if bias.itemsize == 2 else torch.float32
        source, bias = bias, bias.new_empty(*bias.shape[:3], row_length * ALIGN, dtype=dtype)
        bias[..., :keys] = source
    return bias, opaque((*(stride // ALIGN for stride in _strides(bias)), row_length, queries))


def _strides(bias: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(bias.shape[:3], bias.stride()[:3], strict=True)]
