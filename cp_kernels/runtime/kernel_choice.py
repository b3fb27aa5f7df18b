"""The block kernel and the fused ops that a call gets."""

import torch

from cp_kernels.blocks import cudnn, registry, sdpa_flags
from cp_kernels.blocks.contract import MOST_BATCH_OR_HEADS, KernelRequest
from cp_kernels.blocks.padded import PaddedKernel
from cp_kernels.blocks.vendor import VendorKernel
from cp_kernels.ops import FusedOps, select_ops
from cp_kernels.parallel.runner import Inputs
from cp_kernels.plan.mask import UNBOUNDED
from cp_kernels.plan.padding import masked_share
from cp_kernels.profile import active
from cp_kernels.runtime.options import Options
from cp_kernels.runtime.padding import has_steady_length, padding_of
from cp_kernels.runtime.plans import Plan
from cp_kernels.runtime.replay import atomic_kernel, atomic_ops
from cp_kernels.runtime.spec import MaskSpec, Spec, decode_mask

_FEW_MASKED = 1 / 4  # of the keys. With them at 425 TFLOP/s and the others at 674, cuDNN is still ahead of Triton's 501


def choose_kernels(inputs: Inputs, mask: MaskSpec, options: Options, training: bool) -> None:
    """Raise if a kernel that was asked for by name cannot take the call."""
    request = _request(inputs, mask, options, training)
    registry.choose(options.block, request, active.on(request.device))
    select_ops(options.ops, request.device)


def kernels_for(spec: Spec, plan: Plan, replays: bool = False) -> tuple[registry.Choice, FusedOps]:
    """With what the host knows of the padding, which may steer `auto` and which a vendor's kernel is cut by."""
    inputs, mask, options, _, training, *_ = spec
    padding = None if inputs.key_mask is None else padding_of(spec)
    on_gpu = not inputs.query.is_cpu
    suits_cudnn = padding is not None and (not on_gpu or has_steady_length(plan.ring.queries))
    few_masked_keys = padding is not None and on_gpu and suits_cudnn and masked_share(padding) <= _FEW_MASKED
    request = _request(inputs, mask, options, training, plan.all_queries, few_masked_keys)
    choice = registry.choose_proven(options.block, request, active.on(request.device))
    kernel, ops = choice.kernel, select_ops(options.ops, request.device)
    if replays:
        kernel, ops = atomic_kernel(kernel), atomic_ops(ops)
    if padding and isinstance(kernel, VendorKernel) and (suits_cudnn or choice.kernel is not cudnn.KERNEL):
        kernel = PaddedKernel(kernel, padding)
    return choice._replace(kernel=kernel), ops


def _request(
    inputs: Inputs,
    mask: MaskSpec,
    options: Options,
    training: bool,
    all_queries: int = UNBOUNDED,
    few_masked_keys: bool = False,
) -> KernelRequest:
    query, key_mask = inputs.query, inputs.key_mask
    visibility = decode_mask(*mask.key())
    left, right = visibility.reach
    return KernelRequest(
        query.device,
        query.dtype,
        query.shape[3],
        inputs.value.shape[3],
        causal=right < UNBOUNDED,
        window=left < all_queries - 1,  # a longer one hides nothing
        documents=visibility.has_many_blocks,
        key_mask=None if key_mask is None else "bool" if key_mask.dtype == torch.bool else "additive",
        key_mask_per_head=key_mask is not None and key_mask.shape[1] > 1,
        bias=inputs.bias is not None,
        softcap=options.softcap is not None,
        dropout=options.dropout > 0,
        training=training,
        huge_grid=max(query.shape[0], query.shape[2]) > MOST_BATCH_OR_HEADS,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        sdpa_flags=sdpa_flags.read(),
        few_masked_keys=few_masked_keys,
        sparse=visibility.is_sparse,
        chosen=None if mask.states is None else "whole" if mask.patterns is None else "partial",
        sinks=inputs.sinks is not None,
        heads_per_kv=query.shape[2] // inputs.key.shape[2],
    )
