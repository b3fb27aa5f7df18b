"""The Triton attention kernels' fixed configurations. `bench/tune_triton.py` searches for better ones.

They are not autotuned: a trial run would corrupt the accumulator, and stall one rank while the others wait.
"""

from typing import NamedTuple

MAX_TILE = 256  # rows or columns
MAX_HEAD_SIZE = 256


class LaunchConfig(NamedTuple):
    rows: int  # owned by one program: queries, or keys for dK and dV
    columns: int  # streamed past them at a time
    warps: int
    stages: int
    descriptors: bool = False  # load by tensor descriptor, where the head sizes are whole 16-byte vectors
    registers: int | None = None  # NVIDIA only: a thread's limit; a low one fits one more program on a multiprocessor


class Config(NamedTuple):
    forward: LaunchConfig
    query_gradient: LaunchConfig
    key_gradients: LaunchConfig


def _tma(rows: int, columns: int, warps: int, stages: int, registers: int | None = None) -> LaunchConfig:
    return LaunchConfig(rows, columns, warps, stages, True, registers)


def _pointers(rows: int, columns: int, warps: int, stages: int) -> LaunchConfig:
    return LaunchConfig(
        rows, columns, warps, stages, False, 255
    )  # left to choose, ptxas may spill to fit more programs


# By (architecture or any, kind of call, largest head size). A call takes the first row that serves it.
# "half" serves fp16 and bf16 with no bias and head sizes that are multiples of 8. "bias" has room for all calls in
# those dtypes, and "fp32" for every call.
CONFIGS: dict[tuple[str | None, str, int], Config] = {
    # Timed on an H100 with Triton 3.6.
    ("sm_90", "half", 64): Config(_tma(64, 128, 4, 2, 168), _tma(128, 64, 8, 3, 128), _tma(64, 64, 4, 3)),
    ("sm_90", "half", 128): Config(_tma(128, 128, 8, 3), _tma(128, 64, 8, 3), _tma(64, 64, 4, 2)),
    ("sm_90", "half", 256): Config(_tma(128, 64, 8, 2), _tma(128, 32, 8, 3), _tma(64, 64, 8, 2)),
    ("sm_90", "bias", 128): Config(_tma(64, 64, 4, 2), _tma(64, 64, 4, 2), _tma(64, 32, 4, 3)),
    ("sm_90", "fp32", 128): Config(*[LaunchConfig(64, 32, 8, 2)] * 3),
    # Only compiled: chosen to fit shared memory and, up to a head size of 128, not to spill.
    ("sm_100", "half", 64): Config(_tma(128, 128, 8, 2), _tma(128, 64, 4, 3), _tma(128, 64, 4, 3)),
    ("sm_100", "half", 128): Config(_tma(128, 64, 8, 3), _tma(128, 64, 8, 3), _tma(64, 64, 8, 3)),
    ("sm_80", "half", 64): Config(_pointers(128, 64, 4, 3), _pointers(128, 32, 8, 3), _pointers(64, 32, 4, 3)),
    ("sm_80", "half", 128): Config(_pointers(128, 64, 8, 3), _pointers(64, 32, 4, 2), _pointers(64, 64, 8, 2)),
    ("sm_86", "half", 64): Config(_pointers(128, 64, 4, 3), _pointers(128, 32, 8, 3), _pointers(64, 32, 4, 2)),
    ("sm_86", "half", 128): Config(_pointers(128, 64, 8, 2), _pointers(64, 32, 4, 2), LaunchConfig(64, 64, 8, 2)),
    ("gfx942", "half", 64): Config(_pointers(128, 64, 4, 2), _pointers(128, 32, 4, 1), _pointers(128, 32, 4, 1)),
    ("gfx942", "half", 128): Config(_pointers(128, 64, 4, 2), _pointers(128, 32, 4, 1), _pointers(128, 32, 4, 1)),
    ("gfx942", "bias", 128): Config(*[_pointers(64, 32, 4, 2)] * 3),
    (None, "bias", 128): Config(_pointers(64, 32, 4, 2), LaunchConfig(64, 32, 4, 2), _pointers(64, 32, 8, 2)),
    (None, "bias", 256): Config(_pointers(64, 32, 4, 2), _pointers(32, 16, 4, 2), _pointers(32, 32, 8, 2)),
    (None, "fp32", 256): Config(_pointers(32, 16, 4, 2), _pointers(16, 16, 4, 2), _pointers(16, 16, 4, 2)),
}
INTERPRETER = Config(*[_pointers(64, 64, 4, 1)] * 3)

_SERVES = {"half": ("half", "bias", "fp32"), "bias": ("bias", "fp32"), "fp32": ("fp32",)}
# Those that have no rows here, by the one that has their instructions and shared memory.
_ALIKE = {
    "sm_87": "sm_80",
    "sm_89": "sm_86",
    "sm_120": "sm_86",
    "sm_121": "sm_86",
    "sm_103": "sm_100",
    "gfx950": "gfx942",
}


def choose_config(architecture: str, kind: str, head_size: int) -> Config:
    config = CONFIGS[row_for(architecture, kind, head_size)]
    is_nvidia = architecture.startswith("sm_")
    return config if is_nvidia else Config(*(tiling._replace(registers=None) for tiling in config))


def row_for(architecture: str, kind: str, head_size: int) -> tuple[str | None, str, int]:
    architectures = (_ALIKE.get(architecture, architecture), None)
    return next(row for row in CONFIGS if row[0] in architectures and row[1] in _SERVES[kind] and head_size <= row[2])
