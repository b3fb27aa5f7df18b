"""The Triton attention kernels' fixed configurations. `bench/tune_triton.py` searches for better ones.

They are not autotuned: a trial run would corrupt the accumulator, and stall one rank while the others wait.
"""

from typing import NamedTuple


class Tiling(NamedTuple):
    rows: int  # owned by one program: queries, or keys for dK and dV
    columns: int  # streamed past them at a time
    warps: int
    stages: int
    descriptors: bool = False  # stream by tensor descriptor, where the head sizes are whole 16-byte vectors
    registers: int | None = None  # a cap, to fit one more program on a multiprocessor


class Config(NamedTuple):
    forward: Tiling
    query_gradient: Tiling
    key_gradients: Tiling


MAX_TILE = 256  # rows or columns
HEAD_SIZES = (64, 128, 256)

HALF = {
    ("sm_90", 128): Config(Tiling(128, 128, 8, 3, True), Tiling(128, 64, 8, 3, True), Tiling(128, 64, 8, 3, True)),
}
INTERPRETER = Config(*[Tiling(64, 64, 4, 1)] * 3)


def choose_config(architecture: str | None, head_size: int, half: bool, bias: bool) -> Config:
    return INTERPRETER if architecture is None else HALF["sm_90", 128]
