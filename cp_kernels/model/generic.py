"""Any `nn.Module`: it runs on sharded tensors, from each block or from where `tokens=` says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from cp_kernels.model import blocks, compat
from cp_kernels.model.adapter import Adapter
from cp_kernels.model.call import Arguments, ShardedCall
from cp_kernels.model.hosts import Settings
from cp_kernels.model.inputs import ALONE
from cp_kernels.model.state import Parallelism, running
from cp_kernels.patches import Patches
from cp_kernels.sharded_tensor import ShardedTensor, split
from cp_kernels.sharded_tensor.domain import domain_numbered
from cp_kernels.sharded_tensor.ownership import zigzag
from cp_kernels.sharded_tensor.steps import is_known_shard, step

_HEADS = ("num_heads", "n_heads", "n_head", "heads", "num_attention_heads")


class GenericAdapter(Adapter):
    advice = f"All ranks must pass the same whole inputs: seed them alike, or use cp_kernels.broadcast. {ALONE}"

    def __init__(self, model: nn.Module, parallelism: Parallelism, settings: Settings) -> None:
        self.parallelism, self._names, self._tokens = parallelism, compat.argument_names(model), settings.tokens or {}

    def start(self, root: nn.Module, sharded: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ShardedCall:
        dims = {name: dim for name, dim in self._tokens.items() if name in self._names}
        return GenericCall(self.parallelism, root, sharded and self.parallelism.grid.world > 1, self._names, dims)

    def is_known(self, module: nn.Module) -> bool:
        return False

    def place(self, model: nn.Module, placed: Patches) -> None:
        places: dict[nn.Module, int | None] = dict.fromkeys(blocks.innermost_blocks(model))
        places |= {_at(model, path): dim for path, dim in self._tokens.items() if path not in self._names}
        for module, dim in places.items():
            placed.add_hooks(module.register_forward_pre_hook(SplitFirst(self.parallelism, dim), with_kwargs=True))


def check(model: nn.Module, tokens: Mapping[str, int] | None) -> None:
    """Raise unless it is known where the model's sequence is."""
    names = compat.argument_names(model)
    for name in tokens or ():
        if name not in names:
            _at(model, name)
    if not tokens and not blocks.innermost_blocks(model):
        where = "attends in its own forward" if blocks.attends(model) else "has no attention module"
        raise NotImplementedError(
            f"{type(model).__name__} {where}, so cp_kernels cannot tell where its sequence is. Say so with tokens=, as "
            f"in tokens={{{names[0] if names else 'blocks.0'!r}: 1}} for dim 1 of that argument or submodule's input"
        )


def heads_of(model: nn.Module) -> int:
    """Return the fewest heads that its attention modules tell of. Without any, 1: a ring suits any model."""
    found = (getattr(module, name, None) for module in filter(blocks.is_attention, model.modules()) for name in _HEADS)
    return min((heads for heads in found if type(heads) is int and heads > 0), default=1)


def _at(model: nn.Module, path: str) -> nn.Module:
    try:
        module = model.get_submodule(path)
    except AttributeError:
        module = None
    if module is None or module is model or type(module).forward is nn.Module.forward:
        raise ValueError(
            f"tokens names {path!r}, which is neither an argument of {type(model).__name__}.forward "
            f"({', '.join(compat.argument_names(model))}) nor a submodule that is called, such as 'blocks.0'"
        )
    return module


class GenericCall(ShardedCall):
    tracked = True

    def __init__(
        self, parallelism: Parallelism, root: nn.Module, sharded: bool, names: tuple[str, ...], dims: dict[str, int]
    ) -> None:
        super().__init__(parallelism, root, sharded)
        self._names, self._dims = names, dims

    def compared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        named = dict(zip(self._names[: len(args)], args[: len(self._names)], strict=True))
        return named | kwargs | {"args": args[len(self._names) :]}

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not self.sharded:
            return args, kwargs
        args, kwargs = self.after_begin((args, kwargs))
        positional, kwargs = list(args), dict(kwargs)
        for name, dim in self._dims.items():
            holder, key = (positional, self._names.index(name)) if name in self._names[: len(args)] else (kwargs, name)
            if isinstance(x := holder[key] if holder is positional else kwargs.get(name), Tensor):  # type: ignore[index]
                holder[key] = _split(x, dim, self.domain.number)  # type: ignore[index]
        return tuple(positional), kwargs

    def leave(self, module: nn.Module, output: Any) -> Any:
        return output


@dataclass(eq=False)
class SplitFirst:
    """A module's hook, which splits its first tensor argument. Any choice of dim is exact."""

    parallelism: Parallelism
    dim: int | None  # None for the longest but the last

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        call = running(self.parallelism)
        if call is None or not call.sharded:
            return None
        x = next(iter([value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]), None)
        if x is None or is_known_shard(x) or x.is_nested or (self.dim is None and x.ndim < 2):
            return None
        shards = _split(x, self.dim, call.domain.number)
        # `attention(x, x, x)` may ask whether its arguments are one tensor.
        return tuple([shards if y is x else y for y in args]), {
            key: shards if y is x else y for key, y in kwargs.items()
        }


@step()
def _split(x: Tensor, dim: int | None, number: int) -> Tensor:
    if type(x) is ShardedTensor:
        return x
    domain = domain_numbered(number)
    if dim is None:
        dim = max((size, dim) for dim, size in enumerate(x.shape[:-1]))[1]
    elif not -x.ndim <= dim < x.ndim:
        raise ValueError(f"tokens gives dim {dim} for a tensor of shape {tuple(x.shape)}; give the sequence's dim")
    length = x.shape[dim]
    return x if length < domain.grid.world else split(x, dim, domain, zigzag(domain.grid, length))
