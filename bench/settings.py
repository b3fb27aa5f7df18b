"""What the command line chose."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


class Rates(NamedTuple):
    """What a prediction assumes of each rank. The defaults are round figures for H100s with NVLink and InfiniBand."""

    tflops: float = 500.0
    node_gbit: float = 2400.0  # sent each second to ranks of the same node
    network_gbit: float = 400.0  # and to ranks of other nodes


@dataclass(frozen=True)
class Settings:
    """None, or an empty tuple, leaves the choice to the suite."""

    device: torch.device
    dtype: torch.dtype | None = None
    tokens: int | None = None  # of one rank
    heads: int | None = None
    ranks: tuple[int, ...] = ()
    shapes: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()
    link: float | None = None  # Gbit/s
    rates: Rates = Rates()  # noqa: RUF009
    rounds: int | None = None
    skip: tuple[str, ...] = ()

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def attention_dtype(self) -> torch.dtype:
        return self.dtype or (torch.bfloat16 if self.on_gpu else torch.float32)

    def skips(self, contender: str) -> bool:
        return any(word.lower() in contender.lower() for word in self.skip)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
