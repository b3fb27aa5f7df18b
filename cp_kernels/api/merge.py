"""`merge`: the online-softmax merge, for loops of the user's own."""

import torch
from torch import Tensor

from cp_kernels.api import validation
from cp_kernels.ops import select_ops
from cp_kernels.runtime.library import define_op
from cp_kernels.runtime.options import read_option


def merge(
    out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor, inplace: bool = False, ops: str | None = None
) -> tuple[Tensor, Tensor]:
    """Join the attention of the same queries to two disjoint sets of keys, in one pass. It has no gradient.

    Args:
        out, block_out: (batch, tokens, heads, head_dim), each in fp32, fp16 or bf16.
        lse, block_lse: (batch, tokens, heads), fp32, natural log. A side whose lse is -inf is ignored.
        inplace: Write the result into `out` and `lse`.
        ops: As in `attention`.

    Returns:
        The merged out, in `out`'s dtype, and lse. Keep `out` in fp32 to round only once over many blocks.

    Raises:
        TypeError, ValueError: An argument is not as described or requires a gradient, or `inplace` is set and the
            elements of `out` overlap.
        RuntimeError: The `ops` that were named cannot run on this device.
    """
    _check(out, lse, block_out, block_lse)
    new_out, new_lse = out if inplace else out.new_empty(out.shape), lse.new_empty(lse.shape)
    if inplace and any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"out has strides {out.stride()}; with inplace=True its elements must not overlap")
    _MERGE(None if inplace else out, lse, block_out, block_lse, new_out, new_lse, read_option("ops", ops))
    return (out, lse.copy_(new_lse)) if inplace else (new_out, new_lse)


def _check(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> None:
    for name, tensor in (("out", out), ("lse", lse), ("block_out", block_out), ("block_lse", block_lse)):
        validation.check_tensor(name, tensor, out)
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, and merge has none; detach it, or use cp_kernels.attention")
        if name.endswith("out") and (
            tensor.ndim != 4 or tensor.shape != out.shape or tensor.dtype not in validation.DTYPES
        ):
            raise ValueError(
                f"{name} is {validation.describe(tensor)}; both outputs must be (batch, tokens, heads, head_dim), "
                "of one shape, in float32, float16 or bfloat16"
            )
        if name.endswith("lse") and (tensor.shape != out.shape[:3] or tensor.dtype != torch.float32):
            raise ValueError(
                f"{name} is {validation.describe(tensor)}; it must be float32, "
                f"(batch, tokens, heads) = {tuple(out.shape[:3])}"
            )


def _merge(
    out: Tensor | None, lse: Tensor, block_out: Tensor, block_lse: Tensor, new_out: Tensor, new_lse: Tensor, ops: str
) -> None:
    outs = (new_out if out is None else out, block_out)
    select_ops(ops, lse.device).merge(outs, (lse, block_lse), new_out, new_lse)
    torch.autograd.graph.increment_version(new_out)  # kernels write behind autograd's back


_MERGE = define_op(
    "merge(Tensor? out, Tensor lse, Tensor block_out, Tensor block_lse, Tensor(a!) new_out, "
    "Tensor(b!) new_lse, str ops) -> ()",
    _merge,
    lambda *_: None,
)
