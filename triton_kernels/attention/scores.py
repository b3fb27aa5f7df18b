"""From q and k to softmax weights, in the same way forward and backward.

With FUSE_SCALE, scores are the unscaled q.k, and the scale is applied in the exponent's one multiply-add. That needs a
positive scale and nothing to add but 0 or -inf. Otherwise scores are logits, and the row's maximum is subtracted before
the change to base 2, so that a large additive term cancels exactly.
"""

import triton
import triton.language as tl

from cp_kernels.triton_kernels.runtime import INTERPRETED, rounded, widened

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """acc + a @ b, with `a` rounded to b's dtype. fp32 stays fp32, where Triton's default is TF32."""
    if a.dtype != b.dtype:
        a = rounded(a, b.dtype)
    if INTERPRETED:  # it would multiply bf16's bits as integers
        a, b = widened(a), widened(b)
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def compute_scores(qk: tl.tensor, scale: tl.tensor, softcap: tl.tensor, FUSE_SCALE: tl.constexpr) -> tl.tuple:
    """The scores for these values of q.k, and the softcap's derivative."""
    scores, dtanh = qk, 1.0
    if softcap is not None:
        tanh = _tanh(qk * (scale / softcap))
        scores, dtanh = tanh * softcap, 1 - tanh * tanh
    elif not FUSE_SCALE:
        scores = qk * scale
    return scores, dtanh


@triton.jit
def add_term(scores: tl.tensor, term: tl.tensor) -> tl.tensor:
    """scores + term. Triton would make a plain sum's term the dot's accumulator, and then stop prefetching it."""
    return tl.fma(scores, tl.full(scores.shape, 1, tl.float32), tl.broadcast_to(term, scores.shape))


@triton.jit
def softmax_shift(logit: tl.tensor, FUSE_SCALE: tl.constexpr) -> tl.tensor:
    """What `exp_scores` subtracts, given each row's maximum or lse. Finite, so an empty row gets zeros, not NaN."""
    shift = tl.where(logit == -float("inf"), 0.0, logit)
    if FUSE_SCALE:
        shift *= LOG2E
    return shift


@triton.jit
def exp_scores(scores: tl.tensor, shift: tl.tensor, scale: tl.tensor, FUSE_SCALE: tl.constexpr) -> tl.tensor:
    return tl.exp2(scores * (scale * LOG2E) - shift if FUSE_SCALE else (scores - shift) * LOG2E)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to fp32, unlike the GPU's instruction, and with no library that the interpreter or AMD lacks."""
    exp = tl.exp2(tl.abs(x) * (-2 * LOG2E))
    magnitude = (1 - exp) / (1 + exp)  # cancels near 0, where the series is used instead
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, tl.where(x < 0, -magnitude, magnitude))
