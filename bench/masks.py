"""Masks as models have them, for the benchmarks and the manual's pictures."""

import math
import random
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from cp_kernels import Mask

BLOCK = 128  # tokens; FlexAttention's too
PREFIX_SHARE = 0.25


def prefix(length: int, share: float = PREFIX_SHARE) -> Mask:
    """A prompt that sees itself both ways, then causal text."""
    tokens = int(length * share)
    return Mask.causal() | Mask.rectangles([(0, tokens, 0, tokens)])


def image_spans(length: int, images: int = 6, share: float = 0.6) -> Mask:
    """Causal text, with images that each see themselves both ways."""
    pitch = length // images
    spans = [(stop - int(pitch * share), stop) for stop in range(pitch, length + 1, pitch)]
    return Mask.causal() | Mask.rectangles([(*span, *span) for span in spans])


def attention_sink(length: int, window: int, sinks: int = 4) -> Mask:
    """A sliding window, and the first tokens."""
    return Mask.causal() & (Mask.window(window, 0) | Mask.rectangles([(0, length, 0, sinks)]))


def video_blocks(blocks: int, frames: int | None = None, text: int = 1) -> Tensor:
    """A block sees its own frame, its neighbourhood in the others, and the text. The text comes last and sees all."""
    index = torch.arange(blocks)
    per_frame = max((blocks - text) // (frames or math.isqrt(blocks)), 1)
    frame, place, is_text = index // per_frame, index % per_frame, index >= blocks - text
    is_near = (place[:, None] - place).abs() <= per_frame // 16
    return (frame[:, None] == frame) | is_near | is_text[:, None] | is_text


def video(length: int, block: int = BLOCK, frames: int | None = None, text: int = 1) -> Mask:
    return Mask.blocks(video_blocks(-(-length // block), frames, text), block)


def visible_keys(
    positions: Tensor,
    length: int,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    cu_seqlens: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """The first and the last key that each query sees. A window or documents must come with `causal`."""
    first = torch.zeros_like(positions) if window is None else (positions - window[0]).clamp(min=0)
    if cu_seqlens is not None:
        boundaries = torch.tensor(cu_seqlens)
        first = first.maximum(boundaries[torch.bucketize(positions, boundaries, right=True) - 1])
    return first, positions if causal else torch.full_like(positions, length - 1)


def long_tailed_documents(length: int, documents: int, seed: int = 0) -> list[int]:
    """The boundaries of documents whose lengths are log-normal, and at least 1."""
    generator = random.Random(seed)
    ends = list(accumulate((generator.lognormvariate(0, 1.25) for _ in range(documents)), initial=0.0))
    return [index + round(end / ends[-1] * (length - documents)) for index, end in enumerate(ends)]
