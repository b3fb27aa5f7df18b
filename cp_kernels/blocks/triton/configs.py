"""The Triton attention kernels' fixed configurations. `bench/tune_triton.py` searches for better ones.

They are not autotuned: a trial run would corrupt the accumulator, and stall one rank while the others wait.

Only the sm_90 entries come from timings, on an H100. The others are chosen to fit shared memory. In 16 bits up to head
size 128, none spills registers with Triton 3.7; some spill up to 24 bytes with 3.5, and two up to 40 with 3.9.
"""

from typing import NamedTuple

MAX_BLOCK_MN = 256  # the largest `block_m` or `block_n`
MAX_HEAD_SIZE = 256

ConfigKey = tuple[str | None, str, int]  # architecture or None for any, kind of call, largest `size_class`


class KernelConfig(NamedTuple):
    """How one kernel is compiled. A program's tile is `block_m` queries, or for dK and dV `block_n` keys."""

    block_m: int  # queries at a time
    block_n: int  # keys at a time
    num_warps: int
    num_stages: int
    descriptors: bool = False  # load by tensor descriptor, where the head sizes are whole 16-byte vectors
    max_registers: int | None = None  # NVIDIA only, per thread; a low limit fits one more program on a multiprocessor
    look_ahead: bool = False  # forward only: overlap each block's softmax with the previous block's p.v

    def compile_options(self) -> dict[str, int]:
        options = {"num_warps": self.num_warps, "num_stages": self.num_stages}
        if self.max_registers:
            options["maxnreg"] = self.max_registers
        return options


class AttentionConfigs(NamedTuple):
    """One configuration for each of the three kernels."""

    forward: KernelConfig
    query_gradient: KernelConfig
    key_gradients: KernelConfig


class Variant(NamedTuple):
    """Changes that counting cannot prove faster, so the benchmarks and the tuner time them. All are deterministic."""

    look_ahead: bool = False  # in the forward loop, where LOOK_AHEAD has an entry
    longest_first: bool = False  # sort the tiles exactly, at some cost in the L2 cache's hits
    split_key_gradients: bool = False  # give a tile of dK/dV to several programs, if the GPU would otherwise idle


DEFAULT = Variant()


def _tma(block_m: int, block_n: int, num_warps: int, num_stages: int, max_registers: int | None = None) -> KernelConfig:
    return KernelConfig(block_m, block_n, num_warps, num_stages, descriptors=True, max_registers=max_registers)


def _pointers(block_m: int, block_n: int, num_warps: int, num_stages: int) -> KernelConfig:
    """With all the registers: left to choose, ptxas may spill to fit more programs."""
    return KernelConfig(block_m, block_n, num_warps, num_stages, max_registers=255)


# Forward, dQ, and dK with dV. A call takes the first entry that serves it.
# "half" serves fp16 and bf16 with no bias and head sizes that are multiples of 8. "bias" has room for all calls in
# those dtypes, and "fp32" for every call.
CONFIGS: dict[ConfigKey, tuple[KernelConfig, KernelConfig, KernelConfig]] = {
    # Timed on an H100 with Triton 3.6.
    ("sm_90", "half", 64): (_tma(64, 128, 4, 2, 168), _tma(128, 64, 8, 3, 128), _tma(64, 64, 4, 3)),
    ("sm_90", "half", 128): (_tma(128, 128, 8, 3), _tma(128, 64, 8, 3), _tma(64, 64, 4, 2)),
    ("sm_90", "half", 256): (_tma(128, 64, 8, 2), _tma(128, 32, 8, 3), _tma(64, 64, 8, 2)),
    ("sm_90", "bias", 128): (_tma(64, 64, 4, 2), _tma(64, 64, 4, 2), _tma(32, 64, 4, 3)),
    ("sm_90", "fp32", 128): (KernelConfig(64, 32, 8, 2), KernelConfig(64, 32, 8, 2), KernelConfig(32, 64, 8, 2)),
    # Only compiled: chosen to fit shared memory and, up to a head size of 128, not to spill.
    ("sm_100", "half", 64): (_tma(128, 128, 8, 2), _tma(128, 64, 4, 3, 255), _tma(64, 128, 4, 3)),
    ("sm_100", "half", 128): (_tma(128, 64, 8, 3), _tma(128, 64, 8, 3), _tma(64, 64, 8, 3)),
    ("sm_100", "half", 192): (_tma(128, 64, 8, 2), _tma(64, 32, 8, 2), _tma(32, 64, 8, 3)),
    ("sm_100", "half", 256): (_tma(64, 64, 8, 2), _tma(64, 32, 8, 3), _tma(32, 64, 8, 3)),
    ("sm_80", "half", 64): (_pointers(128, 64, 4, 3), _pointers(128, 32, 8, 3), _pointers(32, 64, 4, 3)),
    ("sm_80", "half", 128): (_pointers(128, 64, 8, 3), _pointers(64, 32, 4, 2), _pointers(64, 64, 8, 2)),
    ("sm_86", "half", 64): (_pointers(128, 64, 4, 3), _pointers(128, 32, 8, 3), _pointers(32, 64, 4, 2)),
    ("sm_86", "half", 128): (_pointers(128, 64, 8, 2), _pointers(64, 32, 4, 2), KernelConfig(64, 64, 8, 2)),
    ("gfx942", "half", 64): (_pointers(128, 64, 4, 2), _pointers(128, 32, 4, 1), _pointers(32, 128, 4, 1)),
    ("gfx942", "half", 128): (_pointers(128, 64, 4, 2), _pointers(128, 32, 4, 1), _pointers(32, 128, 4, 1)),
    ("gfx942", "bias", 128): (_pointers(64, 32, 4, 2), _pointers(64, 32, 4, 2), _pointers(32, 64, 4, 2)),
    (None, "bias", 128): (_pointers(64, 32, 4, 2), KernelConfig(64, 32, 4, 2), _pointers(32, 64, 8, 2)),
    (None, "bias", 256): (_pointers(64, 32, 4, 2), _pointers(32, 16, 4, 2), _pointers(32, 32, 8, 2)),
    (None, "fp32", 256): (_pointers(32, 16, 4, 2), _pointers(16, 16, 4, 2), _pointers(16, 16, 4, 2)),
}
# The look-ahead variant's forward: for plain scores, and for those with a key mask, a softcap or dropout, which
# take more registers. Only compiled: chosen not to spill in the loop. The loop is written for Hopper's asynchronous
# products, so other architectures keep theirs.
LOOK_AHEAD: dict[ConfigKey, tuple[KernelConfig, KernelConfig]] = {
    ("sm_90", "half", 64): (_tma(64, 64, 4, 3, 168), _tma(64, 64, 4, 3)),
    ("sm_90", "half", 128): (_tma(128, 128, 8, 3), _tma(128, 64, 8, 3)),
}
_INTERPRETER = _pointers(64, 64, 4, 1)

_SERVES = {"half": ("half", "bias", "fp32"), "bias": ("bias", "fp32"), "fp32": ("fp32",)}
# Architectures that have no entries here, by the one that has their instructions and shared memory.
_ALIKE = {
    "sm_87": "sm_80",
    "sm_89": "sm_86",
    "sm_120": "sm_86",
    "sm_121": "sm_86",
    "sm_103": "sm_100",
    "gfx950": "gfx942",
}


def size_class(head_dim: int, value_dim: int) -> int:
    """What picks a call's entry. Tiles are powers of two, so 192 stands for wide keys with values of at most 128."""
    widest = max(head_dim, value_dim)
    return widest if widest <= 128 else 192 if value_dim <= 128 else MAX_HEAD_SIZE


def choose_configs(
    architecture: str, kind: str, head_size: int, look_ahead: bool = False, plain: bool = True
) -> AttentionConfigs:
    key = config_key(architecture, kind, head_size)
    configs = AttentionConfigs(*CONFIGS[key])
    if look_ahead and key in LOOK_AHEAD:
        configs = configs._replace(forward=LOOK_AHEAD[key][0 if plain else 1]._replace(look_ahead=True))
    is_nvidia = architecture.startswith("sm_")
    return AttentionConfigs(*(config if is_nvidia else config._replace(max_registers=None) for config in configs))


def within_blocks(configs: AttentionConfigs, q_size: int, k_size: int, patterns: bool) -> AttentionConfigs:
    """With tiles that suit chosen blocks of these sizes, since a tile lies in one block. Only compiled, not timed."""

    def fit(config: KernelConfig, rows: str, most_stages: int) -> KernelConfig:
        block_n = min(config.block_n, 64) if patterns and rows == "block_m" else config.block_n  # or the loop spills
        fitted = config._replace(block_m=_tile(config.block_m, q_size), block_n=_tile(block_n, k_size))
        if getattr(fitted, rows) == getattr(config, rows):
            return fitted
        # Two programs of four warps share a multiprocessor, if their stages leave the shared memory for that.
        return fitted._replace(num_warps=4, num_stages=min(config.num_stages, most_stages))

    forward, dq, dkv = configs
    return AttentionConfigs(fit(forward, "block_m", 3), fit(dq, "block_m", 2), fit(dkv, "block_n", 2))


def _tile(most: int, block_size: int) -> int:
    """The largest that divides the block, if that has the 64 rows of Hopper's products, or else one that covers it."""
    dividing = block_size & -block_size
    return min(most, dividing if dividing >= 64 else max(1 << (block_size - 1).bit_length(), 16))


def interpreter_configs(look_ahead: bool) -> AttentionConfigs:
    return AttentionConfigs(_INTERPRETER._replace(look_ahead=look_ahead), _INTERPRETER, _INTERPRETER)


def config_key(architecture: str, kind: str, head_size: int) -> ConfigKey:
    architectures = (_ALIKE.get(architecture, architecture), None)
    return next(key for key in CONFIGS if key[0] in architectures and key[1] in _SERVES[kind] and head_size <= key[2])
