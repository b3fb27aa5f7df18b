"""Attention on one device: ours with a named block kernel, and torch's."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import cp_kernels
from bench.masks import BLOCK
from bench.problem import FORWARD, Inexact, Problem
from bench.race import Trial, Unavailable, WrongPeer
from cp_kernels.blocks.contract import KernelRequest
from cp_kernels.blocks.registry import choose


def ours(problem: Problem, direction: str, block: str = "auto") -> Trial:
    require_block(problem, direction, block)
    attend = partial(cp_kernels.attention, block=block, key_mask=problem.key_mask, **problem.shape.options)
    return problem.trial(attend, direction)


def require_block(problem: Problem, direction: str, block: str) -> None:
    shape = problem.shape
    call = KernelRequest(
        problem.device,
        problem.dtype,
        shape.head_dim,
        shape.head_dim,
        causal=shape.options["causal"] or shape.mask == "prefix",
        window=shape.mask == "window",
        documents=shape.mask in ("documents", "video"),
        key_mask=None if problem.key_mask is None else "bool",
        training=direction != FORWARD,
    )
    try:
        choose(block, call)
    except ValueError as error:
        raise Unavailable(str(error)) from None


def as_peer(trial: Trial) -> Trial:
    """Another library's, whose wrong result is reported as that, and is no failure of ours."""

    def check() -> float:
        try:
            return trial.check()
        except Inexact as error:
            raise WrongPeer(str(error)) from None

    return Trial(trial.run, check)


def sdpa(problem: Problem, direction: str) -> Trial:
    """With the backend that torch picks. Beyond causal and padding, it needs a dense mask."""
    shape = problem.shape
    attend = partial(
        scaled_dot_product_attention,
        attn_mask=problem.key_mask if shape.mask in ("full", "padding", "causal") else problem.visible(),
        is_causal=shape.mask == "causal",
        enable_gqa=shape.kv_heads < shape.heads,
    )
    return problem.trial(partial(_heads_first, attend), direction)


def flex(problem: Problem, direction: str) -> Trial:
    """All masks but the block-sparse one are one function, and share a compilation. Making the mask is not timed."""
    from torch.nn.attention.flex_attention import create_block_mask

    shape, first, last = problem.shape, problem.first_key.int(), problem.last_key.int()

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key <= last[query])

    def sees_block(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert problem.blocks is not None
        return problem.blocks[query, key // BLOCK]

    function = sees if problem.blocks is None else sees_block
    mask = create_block_mask(function, None, None, shape.queries, shape.keys, device=problem.device)
    return flex_under(problem, direction, lambda: mask)


def flex_under(problem: Problem, direction: str, mask: Callable[[], Any], autotunes: bool = False) -> Trial:
    """`mask` returns the BlockMask, in each timed call."""
    if problem.device.type == "cpu" and direction != FORWARD:
        raise Unavailable("it has no backward on a CPU")
    compiled, grouped = _compiled_flex(autotunes), problem.shape.kv_heads < problem.shape.heads

    def attend(*inputs: Tensor) -> Tensor:
        return compiled(*inputs, block_mask=mask(), enable_gqa=grouped)

    return problem.trial(partial(_heads_first, attend), direction)


@cache
def _compiled_flex(autotunes: bool) -> Any:
    from torch._functorch import config
    from torch.nn.attention.flex_attention import flex_attention

    config.donated_buffer = False  # or its backward could not run twice on one forward
    mode = "max-autotune-no-cudagraphs" if autotunes else None
    return torch.compile(flex_attention, fullgraph=True, dynamic=False, mode=mode)


def _heads_first(attend: Any, *inputs: Tensor) -> Tensor:
    return attend(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)
