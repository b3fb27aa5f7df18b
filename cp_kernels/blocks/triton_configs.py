"""The Triton attention kernels' fixed configurations. `bench/tune_triton.py` searches for better ones.

They are not autotuned: a trial run would corrupt the accumulator, and stall one rank while the others wait.
Only the sm_90 rows were timed, on an H100 with Triton 3.6. The rest were chosen from the compiler's report alone.
"""

from typing import NamedTuple

MAX_TILE = 256  # rows or columns
MAX_HEAD_SIZE = 256


class Tiling(NamedTuple):
    rows: int  # owned by one program: queries, or keys for dK and dV
    columns: int  # streamed past them at a time
    warps: int
    stages: int
    descriptors: bool = False  # load by tensor descriptor, where the head sizes are whole 16-byte vectors
    registers: int | None = None  # a cap, to fit one more program on a multiprocessor


class Config(NamedTuple):
    forward: Tiling
    query_gradient: Tiling
    key_gradients: Tiling


def _row(*tilings: tuple[int, int, int, int] | Tiling) -> Config:
    return Config(*(Tiling(*tiling) for tiling in tilings))


def _tma(rows: int, columns: int, warps: int, stages: int, registers: int | None = None) -> Tiling:
    return Tiling(rows, columns, warps, stages, True, registers)


# By (architecture, kind of call, largest head size). A call takes the first row that can serve it.
# "half" is fp16 or bf16 without a bias, "bias" is those with or without one, and "fp32" is anything.
CONFIGS: dict[tuple[str | None, str, int], Config] = {
    ("sm_90", "half", 64): _row(_tma(64, 128, 4, 2, 168), _tma(128, 64, 8, 3, 128), _tma(64, 64, 4, 3)),
    ("sm_90", "half", 128): _row(_tma(128, 128, 8, 3), _tma(128, 64, 8, 3), _tma(64, 64, 4, 2)),
    ("sm_90", "half", 256): _row(_tma(128, 64, 8, 2), _tma(128, 32, 8, 3), _tma(64, 64, 8, 2)),
    ("sm_90", "bias", 128): _row(_tma(64, 64, 4, 2), _tma(64, 64, 4, 2), _tma(64, 64, 4, 2)),
    ("sm_100", "half", 64): _row(_tma(128, 128, 8, 2), _tma(128, 64, 4, 3), _tma(128, 64, 4, 3)),
    ("sm_100", "half", 128): _row(_tma(128, 64, 8, 3), _tma(128, 64, 8, 3), _tma(64, 64, 8, 3)),
    ("sm_80", "half", 64): _row((128, 64, 4, 3), (64, 64, 4, 3), (64, 32, 4, 3)),
    ("sm_80", "half", 128): _row((128, 64, 8, 3), (64, 32, 4, 2), (64, 64, 8, 2)),
    ("sm_86", "half", 64): _row((128, 64, 4, 3), (64, 64, 4, 3), (64, 32, 4, 3)),
    ("sm_86", "half", 128): _row((128, 64, 8, 2), (64, 32, 4, 2), (64, 64, 8, 2)),
    ("gfx942", "half", 64): _row((128, 64, 4, 2), (128, 64, 4, 2), (128, 32, 4, 2)),
    ("gfx942", "half", 128): _row((128, 64, 4, 2), (128, 32, 4, 1), (128, 32, 4, 1)),
    (None, "bias", 128): _row((64, 32, 4, 2), (64, 32, 4, 2), (64, 32, 4, 2)),
    (None, "bias", 256): _row((64, 32, 4, 2), (32, 16, 4, 2), (32, 32, 8, 2)),
    (None, "fp32", 256): _row((32, 16, 4, 1), (32, 16, 4, 1), (16, 16, 4, 1)),
}
INTERPRETER = _row((64, 64, 4, 1), (64, 64, 4, 1), (64, 64, 4, 1))

_SERVES = {"half": ("half", "bias", "fp32"), "bias": ("bias", "fp32"), "fp32": ("fp32",)}
# Those that have no rows here, by the one that has their instructions and shared memory.
_ALIKE = {"sm_87": "sm_80", "sm_89": "sm_86", "sm_120": "sm_86", "sm_121": "sm_86", "sm_103": "sm_100", "gfx950": "gfx942"}


def choose_config(architecture: str, kind: str, head_size: int) -> Config:
    architectures = (_ALIKE.get(architecture, architecture), None)
    return next(
        config
        for (its_architecture, its_kind, largest), config in CONFIGS.items()
        if its_architecture in architectures and its_kind in _SERVES[kind] and head_size <= largest
    )
