"""From q and k to softmax weights, in the same way forward and backward.

Where FUSED, scores stay bare products and the scale joins the exponent's one multiply-add. That takes a positive scale
and nothing to add but 0 or -inf. Otherwise they are logits, and the row's largest is subtracted before the change to
base 2, so that a large additive term cancels exactly.
"""

import triton
import triton.language as tl

from cp_kernels.triton_kernels.runtime import INTERPRETED, rounded, widened

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + a @ b, with `a` rounded to b's dtype. fp32 stays fp32, where Triton's default is TF32."""
    if a.dtype != b.dtype:
        a = rounded(a, b.dtype)
    if INTERPRETED:  # it would multiply bf16's bits as integers
        a, b = widened(a), widened(b)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def score(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor, FUSED: tl.constexpr) -> tl.tuple:
    """The scores of a tile of q.k, and the softcap's derivative."""
    scores, slope = products, 1.0
    if softcap is not None:
        squashed = _tanh(products * (scale / softcap))
        scores, slope = squashed * softcap, 1 - squashed * squashed
    elif not FUSED:
        scores = products * scale
    return scores, slope


@triton.jit
def add(scores: tl.tensor, term: tl.tensor) -> tl.tensor:
    """Triton would fold a plain sum into the product's accumulator, and then stop prefetching the term."""
    return tl.fma(scores, tl.full(scores.shape, 1, tl.float32), tl.broadcast_to(term, scores.shape))


@triton.jit
def shift_for(logit: tl.tensor, FUSED: tl.constexpr) -> tl.tensor:
    """What `weigh` subtracts, given each row's largest logit or lse. Finite, so an empty row gets zeros, not NaN."""
    shift = tl.where(logit == -float("inf"), 0.0, logit)
    if FUSED:
        shift *= LOG2E
    return shift


@triton.jit
def weigh(scores: tl.tensor, shift: tl.tensor, scale: tl.tensor, FUSED: tl.constexpr) -> tl.tensor:
    return tl.exp2(scores * (scale * LOG2E) - shift if FUSED else (scores - shift) * LOG2E)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to fp32, unlike the GPU's instruction, and with no library that the interpreter or AMD lacks."""
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2E))
    far = (1 - decay) / (1 + decay)  # cancels near 0, where the series takes over
    square = x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, near, tl.where(x < 0, -far, far))
