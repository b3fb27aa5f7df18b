"""What the ranks compare before a call of attention sends anything."""

from functools import lru_cache

from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from cp_kernels.parallel.differences import CALL, Listed
from cp_kernels.parallel.mesh import Grid
from cp_kernels.plan.mask import UNBOUNDED
from cp_kernels.runtime import layouts
from cp_kernels.runtime.spec import Spec

REMEDY = "Every rank must make the same calls, and their backward, with the same shapes (tokens aside) and options."
OWN_SHARDING = "whether the sharding was built on this rank, and not copied from another"


def attention_facts(spec: Spec, direction: str) -> dict[str, object]:
    (query, key, value, sinks, key_mask, bias), mask, options, placement, training = spec
    world = placement.place[0] * placement.place[1]
    return {
        CALL: f"attention's {direction}",
        "batch": query.shape[0],
        "heads": query.shape[2],
        "K/V heads": key.shape[2],
        "head_dim": query.shape[3],
        "value's head_dim": value.shape[3],
        "dtype": query.dtype,
        "device": query.device.type,
        "sharding": layout_fact(placement.query_layout, world),
        "kv_sharding": layout_fact(placement.key_layout, world),
        OWN_SHARDING: is_own(placement.grid),
        "causal or window": [side if side < UNBOUNDED else None for side in (mask.left, mask.right)],
        "cu_seqlens": None if mask.documents is None else _boundaries(layouts.as_bytes(mask.documents)),
        "key_mask (dtype, heads)": None if key_mask is None else (key_mask.dtype, key_mask.shape[1]),
        "bias (dtype, batch, heads, keys)": None if bias is None else (bias.dtype, *bias.shape[:2], bias.shape[3]),
        "sinks": sinks is not None,
        **options._asdict(),
        "whether gradients are needed": training,
    }


def is_own(grid: Grid) -> bool:
    places = (grid.ring_group, grid.ring_rank), (grid.ulysses_group, grid.ulysses_rank)
    return all(_resolve_process_group(name).rank() == rank for name, rank in places if name)  # type: ignore[arg-type]


def layout_fact(encoded: Tensor | None, world: int) -> Listed | None:
    return None if encoded is None else _layout(layouts.as_bytes(encoded), world)


@lru_cache(maxsize=4)
def _layout(encoded: bytes, world: int) -> Listed:
    return Listed(layouts.decode(encoded, world))


@lru_cache(maxsize=2)
def _boundaries(encoded: bytes) -> Listed:
    return Listed(memoryview(encoded).cast("q").tolist())
