"""The forward hooks that carry out a plan on one module."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from cp_kernels.integrations.diffusers import compat, tokens
from cp_kernels.integrations.diffusers.backend import Site
from cp_kernels.integrations.diffusers.call import Context, ModelCall
from cp_kernels.integrations.diffusers.plan import each
from cp_kernels.model.call import Arguments
from cp_kernels.model.lost_sharding import take_keys
from cp_kernels.model.state import BACKEND
from cp_kernels.model.streams import shared_dropout
from cp_kernels.sharded_tensor.steps import to_shards, to_whole

_BACKEND = compat.backend_named(BACKEND)


@dataclass(eq=False)
class Split:
    context: Context
    pattern: str
    entries: dict[Any, Any]
    names: tuple[str, ...]  # of the module's positional arguments
    measured: tuple[str, ...]  # the sequences whose lengths are needed later

    def inputs(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        call = self.context.sharded_call()
        if call is None:
            return args, kwargs
        positional, kwargs = list(args), dict(kwargs)
        for name, how in self.entries.items():
            if name in kwargs:
                kwargs[name] = self._split(call, name, kwargs[name], how)
            elif name in self.names[: len(args)]:
                index = self.names.index(name)
                positional[index] = self._split(call, name, args[index], how)
        return tuple(positional), kwargs

    def outputs(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        call = self.context.sharded_call()
        if call is None:
            return output
        outputs = each(output)
        for index, how in self.entries.items():
            if isinstance(index, int):
                outputs[index] = self._split(call, f"{self.pattern}[{index}]", outputs[index], how)
        return outputs[0] if isinstance(output, Tensor) else tuple(outputs)

    def _split(self, call: ModelCall, name: str, value: Any, how: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, (list, tuple)):
            hows = how if isinstance(how, (list, tuple)) else [how] * len(value)
            if len(hows) != len(value):
                raise ValueError(f"cp_plan has {len(hows)} entries for {name}, which has {len(value)} elements")
            return [self._split(call, f"{name}[{i}]", value[i], hows[i]) for i in range(len(value))]
        if not isinstance(value, Tensor) or isinstance(how, (list, tuple)):
            raise ValueError(f"cp_plan cannot split {name}, a {type(value).__name__}, as {how}")
        if how.expected_dims not in (None, value.ndim) or not -value.ndim <= how.split_dim < value.ndim:
            return value  # as in diffusers: a timestep, say, may be one for all tokens
        if call.tracked:
            return to_shards(value, how.split_dim, call.domain.number)
        if name in self.measured:
            call.measure(name, value, how.split_dim)
        return tokens.split(value, how.split_dim, self.context.parallelism.layer_grid)


@dataclass(eq=False)
class Gather:
    context: Context
    entry: Any
    name: str

    def outputs(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        call = self.context.sharded_call()
        if call is None:
            return output
        outputs, hows = each(output), each(self.entry)
        if len(outputs) != len(hows):
            raise ValueError(f"cp_plan has {len(hows)} entries for the {len(outputs)} outputs of {self.name}")
        outputs = [x if how is None else self._gather(call, x, how.gather_dim) for x, how in zip(outputs, hows)]  # noqa: B905
        return outputs[0] if isinstance(output, Tensor) else tuple(outputs)

    def _gather(self, call: ModelCall, x: Tensor, dim: int) -> Tensor:
        if call.tracked:
            return to_whole(x)
        held = call.tokens((self.context.plan.known.output,))
        return held.sharding().gather(held.drop_dummy_rows(x, dim), dim)


@dataclass(eq=False)
class WholeDropout:
    """A dropout's hook. A tensor that every rank holds whole would stop being so with each rank's own mask."""

    context: Context
    name: str
    is_replicated: bool  # as `models.py` says. So is a tensor with no dim for tokens, such as a timestep's embedding.

    def __call__(self, module: nn.Dropout, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        call = self.context.call
        if call is None or not call.sharded or call.tracked or not (module.training and args):
            return output
        is_whole = self.is_replicated or args[0].ndim < 3
        return shared_dropout(args[0], module.p, call.identity, self.name) if is_whole else output


@dataclass(eq=False)
class Attend:
    context: Context
    site: Site | None  # None if the model's shards are always sharded tensors, which say all that attention needs

    def bind(self, module: Any, args: tuple[Any, ...] = ()) -> None:
        """A processor may serve several attention modules, so each binds it before its call."""
        stock = self.context.stock_backend
        compat.bind_processor(module.processor, stock or _BACKEND, None if stock else self.site)

    def check(self, module: Any, *_: Any) -> None:
        """Refuse a processor that attended within its shard."""
        assert self.site is not None
        call, bypassed = self.site.context.sharded_call(), take_keys()
        if call is None or call.tracked:
            return
        if bypassed or not compat.is_bound(module.processor, _BACKEND, self.site):
            raise RuntimeError(
                f"{type(module).__name__} saw only this rank's keys: a hook or a patch kept "
                f"{type(module.processor).__name__}'s backend and parallel configuration from reaching "
                "dispatch_attention_fn. Remove it, or call the model inside cp_kernels.unsharded(model)"
            )
