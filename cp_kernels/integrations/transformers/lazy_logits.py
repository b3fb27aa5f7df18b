"""The logits of a call with labels, whose loss has not needed them. They are computed and gathered if they are read."""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from cp_kernels.compat import tree_map_only
from cp_kernels.integrations.transformers.batch import Batch
from cp_kernels.integrations.transformers.head.deferred import DeferredLogits
from cp_kernels.model.compat import versions
from cp_kernels.runtime.adjoints import scale_gradient
from cp_kernels.sharded_tensor import Domain
from cp_kernels.sharded_tensor.compat import has_forward_derivatives, make_wrapper, without_subclasses
from cp_kernels.sharded_tensor.dispatch import is_query, name_of
from cp_kernels.sharded_tensor.rules.metadata import of_the_whole

# DDP, FSDP, DeepSpeed and accelerate ask every output about itself, and copy it.
_VIEWS = {"T", "mT", "H", "mH", "real", "imag", "data"}  # the properties that need its values
_COPIES = {"float", "to", "clone", "detach", "contiguous"}
_FUSED = (
    "a compiled call with labels keeps no logits, which would be the whole sequence's on every rank. Leave the labels "
    "out, compile the layers and not the whole model, or use cp_kernels.log_probs"
)


class LazyLogits(Tensor):
    compute: Callable[[], Tensor]
    needs_gradient: bool

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(op), kwargs or {}
        if name == "requires_grad":
            return args[0].needs_gradient
        if is_query(op, of_the_whole) or (op.__name__ == "__get__" and name not in _VIEWS):
            with without_subclasses():
                return op(*args, **kwargs)
        if name == "register_hook" and getattr(args[1], "func", args[1]).__module__.startswith("torch."):
            return None  # FSDP waits for the backward, which also starts from the loss
        if name in _COPIES and isinstance(x := args[0], cls) and not any(isinstance(y, cls) for y in args[1:]):
            if name == "detach" and _in_autograd_function():
                op = Tensor.clone  # inside a wrapper's autograd function, which would attach it again
            like = op(torch.empty(0, dtype=x.dtype, device=x.device), *args[1:], **kwargs)
            needs_gradient = x.needs_gradient and op is not Tensor.detach and like.is_floating_point()
            return _lazy(x.shape, like, needs_gradient, lambda: op(x.compute(), *args[1:], **kwargs))
        args, kwargs = tree_map_only(cls, lambda x: x.compute(), (args, kwargs))
        return op(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda x: x.compute().detach(), (args, kwargs or {}))
        return op(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        """One rank alone may print, so this sends nothing."""
        return f"LazyLogits(shape={tuple(self.shape)})"


class FusedLogits:
    """Stands for the logits that compiled code has fused with the loss. Without it, a tuple's entries would shift."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_FUSED)

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(_FUSED)

    __getitem__ = __add__ = __sub__ = __mul__ = __truediv__ = __len__ = refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(_FUSED)


FUSED = FusedLogits()


def lazy_logits(logits: Tensor, batch: Batch | None, domain: Domain) -> Tensor:
    """Return the whole logits, from this rank's deferred or real ones. All ranks must read them alike."""
    head = logits.head if isinstance(logits, DeferredLogits) and logits.computed is None else nn.Module()
    weights = _versions(head)

    def compute() -> Tensor:
        if _versions(head) != weights:
            raise RuntimeError(
                "these logits are computed when they are read, and the head's weights have changed since the "
                "call; read them before the optimizer's step"
            )
        own = logits.compute() if isinstance(logits, DeferredLogits) else logits
        whole = own if batch is None else domain.note_whole(batch.gather(own))
        is_summed = domain.grad_reduction == "sum" and whole.requires_grad
        return scale_gradient(whole, 1 / domain.grid.world) if is_summed else whole

    needs_gradient = any(
        x.requires_grad for x in (logits.hidden if isinstance(logits, DeferredLogits) else logits, *head.parameters())
    )
    *rows, vocabulary = _shape_of(logits)
    return _lazy(
        torch.Size([*(rows if batch is None else (batch.rows, batch.length)), vocabulary]),
        logits,
        needs_gradient,
        compute,
    )


def _shape_of(logits: Tensor) -> tuple[int, ...]:
    if not isinstance(logits, DeferredLogits):
        return logits.shape
    weights = [weight for weight in logits.head.parameters() if weight.ndim == 2]
    like = torch.empty(1, 1, getattr(logits.head, "out_features", None) or len(weights[0]), device="meta")
    for step in logits.steps:  # one may cut the vocabulary
        like = step(like)
    return (*logits.hidden.shape[:2], like.shape[-1])


def _lazy(shape: torch.Size, like: Tensor, needs_gradient: bool, compute: Callable[[], Tensor]) -> LazyLogits:
    x = make_wrapper(LazyLogits, shape, dtype=like.dtype, device=like.device)
    has_gradients = torch.is_grad_enabled() or _in_autograd_function()

    def as_then() -> Tensor:
        with torch.set_grad_enabled(has_gradients):
            return compute()

    x.compute, x.needs_gradient = cache(as_then), needs_gradient and has_gradients
    return x


def _in_autograd_function() -> bool:
    return not (has_forward_derivatives() or torch.is_inference_mode_enabled())


def _versions(head: nn.Module) -> int:
    return versions(list(head.parameters()))
