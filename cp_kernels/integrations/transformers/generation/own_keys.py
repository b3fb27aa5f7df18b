"""Attention of a decoding step's few queries to this rank's keys, in one pass over those."""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cp_kernels.api.attention import attention
from cp_kernels.api.sdpa_mask import Whole, translate
from cp_kernels.blocks import proof
from cp_kernels.blocks.contract import HIDDEN_BELOW, KernelRequest
from cp_kernels.blocks.triton.kernel import KERNEL as TRITON
from cp_kernels.runtime.options import read_option
from cp_kernels.runtime.padding import PaddedMask, unknown_states

_logger = logging.getLogger("cp_kernels")

_MOST_ROWS = 256  # for each K/V head. More queries than that are limited by arithmetic, as a prompt's are.


def attend_own_keys(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
    """Return out, (batch, queries, heads, value_dim), and then lse, (batch, queries, heads), as one flat fp32 tensor.

    Args:
        query, key, value: (batch, tokens, heads, head_dim).
        mask: As SDPA's, of four dims.
        options: Those of `attention`, without sinks.
    """
    if _suits_the_kernel(query, key, value, options):
        return _in_parts(query, key, value, mask, options["scale"], options["softcap"])
    out, lse = _with_heads_as_rows(query, key, value, mask, options)
    return torch.cat([out.flatten(), lse.flatten()])


def _suits_the_kernel(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    block, tensors = read_option("block", options.get("block")), (query, key, value)
    if options["dropout"] or not (block == "triton" or (block == "auto" and query.is_cuda)):
        return False
    if not 0 < query.shape[1] * query.shape[2] // key.shape[2] <= _MOST_ROWS:
        return False
    if any(x.requires_grad or x.stride(3) != 1 or x.dtype != query.dtype for x in tensors):
        return False
    return _is_proven(query.device, query.dtype, query.shape[3], value.shape[3], bool(options["softcap"]))


def _in_parts(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, softcap: float | None
) -> Tensor:
    from cp_kernels.triton_kernels.decode import launch_decode

    batch, queries, heads, head_dim = query.shape
    rows = batch * queries * heads
    result = query.new_empty(rows * (value.shape[3] + 1), dtype=torch.float32)
    scoring = float(scale or head_dim**-0.5), float(softcap) if softcap else None, HIDDEN_BELOW
    launch_decode(query, key, value, mask.expand(batch, heads, queries, -1), *scoring, result[:-rows], result[-rows:])
    return result


def _with_heads_as_rows(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """For any block kernel: one token's query heads become as many queries of their K/V head."""
    hides_nothing = mask.is_cpu and mask.dtype == torch.bool and mask.all()
    masks: dict[str, Any] = {} if hides_nothing else translate(mask, Whole(query.shape[1]), Whole(key.shape[1]))
    if "key_mask" in masks:  # with states, the step's layers share one program
        masks["key_mask"] = PaddedMask(masks["key_mask"], unknown_states(1))
    if query.shape[1] > 1 or mask.shape[1] > 1 or options["dropout"]:
        return attention(query, key, value, return_lse=True, **options, **masks)
    rows = query[:, 0].unflatten(1, (key.shape[2], -1)).transpose(1, 2)
    out, lse = attention(rows, key, value, return_lse=True, **options, **masks)
    return out.transpose(1, 2), lse.transpose(1, 2)


@cache
def _is_proven(device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int, has_softcap: bool) -> bool:
    """Whether the kernel runs here, and agrees with a CPU's attention on several parts, of which one is hidden."""
    if TRITON.why_not(KernelRequest(device, dtype, head_dim, value_dim)):
        return False
    from cp_kernels.triton_kernels.decode import FEWEST_KEYS

    generator, keys, softcap = torch.Generator("cpu").manual_seed(0), 2 * FEWEST_KEYS + 9, 2.0 * has_softcap
    shapes = (1, 2, 3, head_dim), (1, keys, 1, head_dim), (1, keys, 1, value_dim)
    tensors = [torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(dtype) for shape in shapes]
    mask = torch.rand(1, 1, 2, keys, generator=generator, device="cpu") < 0.5
    mask[..., :FEWEST_KEYS] = False
    query, key, value = (x.float() for x in tensors)
    with torch.autocast("cpu", enabled=False):
        out, lse = attention(
            query, key, value, bias=mask, softcap=softcap, return_lse=True, block="native", ops="torch"
        )
    try:
        query, key, value = (x.to(device) for x in tensors)
        result = _in_parts(query, key, value, mask.to(device), None, softcap).cpu()
        errors = (
            proof.relative_error(got.view_as(right), right)
            for got, right in zip(result.split([out.numel(), lse.numel()]), (out, lse), strict=True)
        )
        fault = None if all(error <= proof.TOLERANCE for error in errors) else "its results are wrong"
    except torch.OutOfMemoryError:  # which says nothing about the kernel
        raise
    except Exception as error:
        fault = f"it raised {type(error).__name__}: {error}"
    if fault:
        _logger.warning("cp-kernels passes over its decoding kernel for %s on %s: %s", dtype, device, fault)
    return fault is None
