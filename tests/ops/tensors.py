"""Tensors in awkward layouts, inside storage that shows any stray write."""

import torch

from cp_kernels.plan.pieces import MAX_TERMS

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LAYOUTS = ("contiguous", "heads_first", "row_slice", "fused", "misaligned", "reversed", "stepped")
VECTOR_LAYOUTS = LAYOUTS[:4]  # rows are dense and aligned, if the head size allows
COUNTS = range(1, MAX_TERMS + 1)
_FILL = 0xFF  # a NaN in each floating dtype


def place(values, layout):
    """A copy of `values`, of three or four dimensions, in that layout."""
    shape, order, start, step = list(values.shape), list(range(values.dim())), [0] * values.dim(), 1
    if layout == "heads_first":
        order[1:3] = 2, 1
    elif layout == "reversed":
        order.reverse()
    elif layout in ("row_slice", "fused"):
        axis = 1 if layout == "row_slice" else 2
        shape[axis], start[axis] = shape[axis] + 5, 3
    elif layout == "stepped":
        step = 2
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    offset = sum(index * stride for index, stride in zip(start, strides, strict=True)) + (layout == "misaligned")
    storage = torch.full(((step + 1) * values.element_size(),), _FILL, dtype=torch.uint8, device=values.device)
    return storage.view(values.dtype).as_strided(values.shape, strides, offset).copy_(values)


def in_turn(choices, index):
    return choices[index % len(choices)]


def unwritten(shape, dtype, device, layout="contiguous"):
    return place(torch.full(shape, torch.nan, dtype=dtype, device=device), layout)


def assert_nothing_around(tensor):
    """Nothing was written to the rest of the storage of a tensor from `place`."""
    storage = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).clone()
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    storage.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size).fill_(_FILL)
    assert (storage == _FILL).all()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def random_values(shape, dtype, device):
    return (torch.rand(shape) < 0.5 if dtype == torch.bool else torch.randn(shape) * 30).to(device, dtype)
