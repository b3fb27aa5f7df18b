"""Mend bf16 in Triton's interpreter, which holds it as uint16, multiplies those integers, and casts by truncating."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


@contextmanager
def bf16_shim():
    """Inside, `tl.dot` of bf16 and the cast from fp32 to bf16 give what a GPU gives. Users have no such shim."""
    create_dot, cast_impl = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def dot(builder, a, b, *rest):
        return create_dot(builder, _widened(a), _widened(b), *rest)

    def cast(builder, source, target):
        if source.dtype.scalar == tl.float32 and target.scalar == tl.bfloat16:
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        return cast_impl(builder, source, target)

    with mock.patch.multiple(InterpreterBuilder, create_dot=dot, cast_impl=cast):
        yield


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
