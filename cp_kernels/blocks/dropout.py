"""Which attention weights dropout keeps: a hash of the seed, the batch row, the head and the two global positions.

Nothing else enters, so every mesh, schedule and kernel drops the same weights, and backward needs no saved mask. In 32
bits, with `mix` MurmurHash3's finalizer:

    row = mix(mix(mix(mix(seed's low half) + batch row) + head) + query position)
    column = mix(mix(mix(seed's high half ^ GOLDEN) + key position) + seed's low half)
    keep = mix(row ^ column) >= rate * 2^32

So a kernel hashes each query and key once, and pays one `mix` for each pair.
"""

import torch
from torch import Tensor

from cp_kernels.blocks.contract import Dropout

GOLDEN = 0x9E3779B9
MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)


def threshold(dropout: Dropout) -> int:
    """A weight is kept when its hash, read as unsigned, is at least this."""
    return min(round(dropout.rate * 2**32), 2**32 - 1)


def kept_scale(dropout: Dropout) -> float:
    return 1 / (1 - dropout.rate) if dropout.rate < 1 else 0.0


def factors(dropout: Dropout, batch: int, heads: int, queries: Tensor, keys: Tensor) -> Tensor:
    """What each weight is multiplied by, as fp32 (batch, heads, queries, keys), from their global positions."""

    def numbers(start: int, size: int) -> Tensor:
        return torch.arange(start, start + size, dtype=torch.int32, device=queries.device)

    low, high = _signed(dropout.seed), _signed((dropout.seed >> 32) ^ GOLDEN)
    rows = _mix(queries.new_full((), low, dtype=torch.int32))
    for coordinate in (numbers(dropout.first_row, batch), numbers(dropout.first_head, heads), queries.int()):
        rows = _mix(rows[..., None] + coordinate)
    columns = _mix(_mix(_mix(keys.new_full((), high, dtype=torch.int32)) + keys.int()) + low)
    # Flipping the top bit of both sides makes the signed comparison an unsigned one.
    kept = _mix(rows[..., None] ^ columns).bitwise_xor_(-(2**31)) >= threshold(dropout) - 2**31
    return kept.float().mul_(kept_scale(dropout))


def _mix(x: Tensor) -> Tensor:
    """In place, on int32 that stands for uint32: products wrap, and shifts are masked to bring in zeros."""
    for shift, multiplier in ((16, MULTIPLIERS[0]), (13, MULTIPLIERS[1]), (16, 1)):
        x ^= (x >> shift).bitwise_and_((1 << (32 - shift)) - 1)
        if multiplier != 1:
            x *= _signed(multiplier)
    return x


def _signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
