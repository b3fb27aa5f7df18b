"""Ops in which an element of the result depends only on the same element of each operand."""

from typing import Any

import torch
from torch import Tensor

from cp_kernels.runtime.library import define_op
from cp_kernels.sharded_tensor.aliases import Buffer, note_write
from cp_kernels.sharded_tensor.dispatch import NoRule, Op, name_of, require, rule
from cp_kernels.sharded_tensor.ownership import Ownership
from cp_kernels.sharded_tensor.tensor import ACTIVATION, ShardedTensor, Wrapper, cut, shard, whole

_ARITHMETIC = """add sub subtract mul multiply div divide true_divide floor_divide remainder fmod neg pow sqrt rsqrt exp
exp2 expm1 log log2 log1p abs sign sin cos tan tanh erf sigmoid square reciprocal floor ceil round clamp clip clamp_min
clamp_max nan_to_num addcmul addcdiv lerp masked_fill relu logical_and logical_or logical_not"""
_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor"


def broadcast_rows(x: Any, back: int, ownership: Ownership, op: Op) -> Any:
    """This rank's part of an operand that broadcasts against dim `back`, which counts from the right."""
    if type(x) is ShardedTensor and x.ownership is ownership and x.axis - x.ndim == back:
        return x.local
    if not isinstance(x, Tensor):
        return x
    if x.ndim < -back or x.shape[back] == 1:
        return whole(x, name_of(op))
    require(x.shape[back] == ownership.length)
    return cut(x, back, ownership, name_of(op))


def longest_shard(*operands: Any) -> ShardedTensor:
    """The operand whose ownership the others take."""
    found = None
    for x in operands:
        if type(x) is ShardedTensor and (found is None or x.ownership.length > found.ownership.length):
            found = x
    if found is None:
        raise NoRule
    return found


def _on_rows(op: Op, x: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    back, ownership, rows = x.axis - x.ndim, x.ownership, list(args)
    for at, y in enumerate(args):  # most of a block's ops come here, so the usual operands take no further call
        if type(y) is ShardedTensor and y.ownership is ownership and y.axis - y.ndim == back:
            rows[at] = y._local if y._buffer is None and y.domain.is_open else y.local
        elif isinstance(y, Wrapper) or (isinstance(y, Tensor) and y.ndim >= -back and y.shape[back] != 1):
            rows[at] = broadcast_rows(y, back, ownership, op)
    if kwargs:
        kwargs = {name: broadcast_rows(value, back, ownership, op) for name, value in kwargs.items()}
    return op(*rows, **kwargs)


@rule(_ARITHMETIC)
@rule(" ".join(f"__{name}__ __r{name}__" for name in _OPERATORS.split()))
@rule("""rsub __neg__ __abs__ __invert__ eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__ isnan isinf
    isfinite maximum minimum atan2 polar complex silu gelu leaky_relu elu mish softplus hardtanh hardswish relu6 clone
    zeros_like ones_like empty_like full_like""")
def pointwise(op: Op, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("inplace"):
        return in_place(op, *args, **kwargs)
    x = args[0] if args else None
    if (
        kwargs
        or len(args) > 2
        or type(x) is not ShardedTensor
        or (type(args[-1]) is ShardedTensor and args[-1].ownership is not x.ownership)
    ):
        x = longest_shard(*args, *kwargs.values())
    result = _on_rows(op, x, args, kwargs)
    return result if result is NotImplemented else shard(result, x.axis - x.ndim, x.ownership, x.domain)


@rule("where")
def where(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    require(len(args) + len(kwargs) == 3)  # with one operand it lists positions
    return pointwise(op, *args, **kwargs)


@rule(" ".join(f"{name}_" for name in _ARITHMETIC.split()))
@rule(" ".join(f"__i{name}__" for name in _OPERATORS.split()))
@rule("copy_ fill_ zero_")
def in_place(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    x = args[0]
    require(type(x) is ShardedTensor)
    _on_rows(op, x, args, kwargs)
    note_write(x.buffer)
    return x


@rule("to type type_as float double half bfloat16 int long bool cpu cuda")
def cast(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Of another tensor, these read only the dtype and the device."""
    if args and type(args[0]) is ShardedTensor:
        args = (args[0]._local, *args[1:])
    if kwargs:
        require(ShardedTensor not in map(type, kwargs.values()))
    if type(x) is not ShardedTensor:
        return op(x, *args, **kwargs)
    local = x._local if x._buffer is None and x.domain.is_open else x.local
    result = op(local, *args, **kwargs)
    if "memory_format" in kwargs:
        return x.like(result, x.axis, buffer=Buffer(x.buffer))
    if result is local:
        return x
    return shard(result, x.axis, x.ownership, x.domain) if isinstance(result, Tensor) else result


@rule("contiguous")
def contiguous(op: Op, x: ShardedTensor, **kwargs: Any) -> Tensor:
    return x.like(op(x.local, **kwargs), x.axis, buffer=Buffer(x.buffer))


@rule("detach data real imag conj")
def view(op: Op, x: ShardedTensor) -> Tensor:
    return x.like(op(x.local), x.axis, buffer=x.buffer)


@rule("requires_grad_")
def requires_grad_(op: Op, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    op(x.local, *args, **kwargs)
    vars(x.local)[ACTIVATION] = True
    return x


@rule("detach_")
def detach_(op: Op, x: ShardedTensor) -> Tensor:
    x._local = x.local.detach()  # the rows may be a view where the whole tensor is none
    note_write(x.buffer)  # whole, it may be the very tensor that `contiguous` was given
    return x


@rule("dropout")
def dropout(op: Op, x: ShardedTensor, p: float = 0.5, training: bool = True, inplace: bool = False, **rest: Any) -> Any:
    """All ranks draw one seed, so their default generators stay in step, and each then draws its own rows' mask."""
    require(not rest and 0 <= p <= 1)
    if not training or p == 0:
        return x
    kept = _KEPT(x.local.detach(), p, torch.randint(1 << 62, (), device="cpu"), x.domain.grid.rank)
    result = x.like(x.local * kept * (1 / (1 - p) if p < 1 else 0), x.axis)
    return x.copy_(result) if inplace else result


def _draw_kept(x: Tensor, p: float, seed: Tensor, rank: int) -> Tensor:
    return _empty_mask(x).bernoulli_(1 - p, generator=torch.Generator(x.device).manual_seed(int(seed) + rank))


def _empty_mask(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.bool)


_KEPT = define_op("kept_rows(Tensor x, float p, Tensor seed, int rank) -> Tensor", _draw_kept, _empty_mask)
