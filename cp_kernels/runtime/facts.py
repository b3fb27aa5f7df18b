"""What the ranks compare before a call sends anything."""

from torch import Tensor

from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.runner import Inputs
from cp_kernels.parallel.transport import group_of
from cp_kernels.peers import agreement
from cp_kernels.peers.differences import CALL, Listed
from cp_kernels.peers.state import peers_of
from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.expression import outline, parse
from cp_kernels.plan.mask import UNBOUNDED
from cp_kernels.profile import active
from cp_kernels.runtime import layouts
from cp_kernels.runtime.options import Options
from cp_kernels.runtime.spec import MaskSpec

REMEDY = "Every rank must make the same calls, and their backward, with the same shapes (tokens aside) and options."
_OWN_SHARDING = "whether the sharding was built on this rank, and not copied from another"


def attention_facts(
    direction: str, inputs: Inputs, mask: MaskSpec, options: Options, training: bool
) -> dict[str, object]:
    query, key, value, sinks, key_mask, bias = inputs
    (batch, _, heads, head_dim), (_, _, kv_heads, value_dim) = query.shape, value.shape
    return {
        CALL: f"attention's {direction}",
        "batch": batch,
        "heads": heads,
        "K/V heads": kv_heads,
        "head_dim": head_dim,
        "value's head_dim": value_dim,
        "dtype": key.dtype,
        "device": query.device.type,
        "causal or window": [side if side < UNBOUNDED else None for side in (mask.left, mask.right)],
        "cu_seqlens": None if mask.documents is None else _integers(layouts.as_bytes(mask.documents)),
        "mask": None if mask.program is None else _mask(layouts.as_bytes(mask.program)),
        "key_mask (dtype, heads)": None if key_mask is None else _key_mask(key_mask, query),
        "bias (dtype, batch, heads, keys)": None if bias is None else (bias.dtype, *bias.shape[:2], bias.shape[3]),
        "sinks": sinks is not None,
        **options._asdict(),
        active.VARIABLE: active.fact(),
        "whether gradients are needed": training,
    }


def _key_mask(mask: Tensor, query: Tensor) -> tuple[object, ...]:
    """Ranks whose masks are on the CPU tell each other where the padding is."""
    return mask.dtype, mask.shape[1], *(["on the CPU"] if mask.device != query.device else [])


def sharding_facts(grid: Grid, queries: Tensor | None, keys: Tensor | None) -> dict[str, object]:
    """From encoded layouts."""
    sharding = _layout_fact(queries, grid.world)
    kv_sharding = sharding if keys is queries else _layout_fact(keys, grid.world)
    degrees = grid.ring, grid.ulysses  # the same ranks may serve as several meshes
    return {"sharding": sharding, "kv_sharding": kv_sharding, "ring x Ulysses": degrees, _OWN_SHARDING: _is_own(grid)}


def note_split(grid: Grid, encoded: Tensor) -> None:
    """For the ranks' next comparison. A data loader's worker may have no process group."""
    if not (agreement.checks(grid) and _exists(grid)):
        return
    if not _is_own(grid):
        raise ValueError(
            f"this sharding is that of rank {grid.rank} of its mesh, and was not built on this rank. "
            "Build it on every rank, from the same arguments, rather than sending it"
        )
    peers = peers_of(grid)
    peers.splits += 1
    peers.split_layouts += _layout(layouts.as_bytes(encoded), grid.world).digest


def _exists(grid: Grid) -> bool:
    try:
        for name in filter(None, (grid.ring_group, grid.ulysses_group)):
            group_of(name)
    except RuntimeError:
        return False
    return True


def _is_own(grid: Grid) -> bool:
    places = (grid.ring_group, grid.ring_rank), (grid.ulysses_group, grid.ulysses_rank)
    return all(group_of(name).rank() == rank for name, rank in places if name)


def _layout_fact(encoded: Tensor | None, world: int) -> Listed | None:
    return None if encoded is None else _layout(layouts.as_bytes(encoded), world)


@sized_cache(16, 4 << 20, lambda _, encoded, world: 8 * len(encoded))
def _layout(encoded: bytes, world: int) -> Listed:
    return Listed(layouts.decode(encoded, world))


@sized_cache(16, 4 << 20, lambda _, encoded: 6 * len(encoded))
def _integers(encoded: bytes) -> Listed:
    return Listed(memoryview(encoded).cast("q").tolist())


@sized_cache(16, 4 << 20, lambda _, program: 6 * len(program))
def _mask(program: bytes) -> Listed:
    return Listed(outline(parse(memoryview(program).cast("q"))))
