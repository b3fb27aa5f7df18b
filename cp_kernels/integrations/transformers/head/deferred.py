"""Logits that are not computed until the loss takes them, a chunk at a time.

Models scale or cap their logits in their own forward, after the head. So the forward runs as it is, but gets a
placeholder from the head, which records such steps. Any other use computes the logits whole, and is exact too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from cp_kernels.compat import tree_map_only
from cp_kernels.integrations.transformers.head.chunks import Projection
from cp_kernels.integrations.transformers.head.cross_entropy import chunked_cross_entropy
from cp_kernels.integrations.transformers.state import current_call
from cp_kernels.model import compat
from cp_kernels.patches import Patches

Step = Callable[[Tensor], Tensor]
Use = Callable[[Projection, Tensor], Tensor]

_POINTWISE = {"mul", "__mul__", "__rmul__", "div", "__truediv__", "tanh", "float", "contiguous"}
_KNOWN_PROPERTIES = (Tensor.dtype.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]
_FSDP, _TENSOR_PARALLEL, _ZERO = "torch.distributed.fsdp", "torch.distributed.tensor", "deepspeed"


class DeferredLogits(Tensor):
    """Holds no data: as a tensor it is (rows, tokens, 0)."""

    head: nn.Module
    hidden: Tensor
    steps: tuple[Step, ...]
    autocast: Callable[[], torch.autocast]
    computed: Tensor | None

    @staticmethod
    def of(head: nn.Module, hidden: Tensor, steps: tuple[Step, ...] = ()) -> "DeferredLogits":
        device_type = hidden.device.type
        autocast = torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if autocast else hidden.dtype
        logits = _apply(steps, hidden.new_empty((*hidden.shape[:-1], 0), dtype=dtype)).as_subclass(DeferredLogits)
        logits.head, logits.hidden, logits.steps, logits.computed = head, hidden, steps, None
        # A forward that is wrapped in autocast may return before the logits are needed.
        logits.autocast = partial(torch.autocast, device_type, dtype if autocast else None, autocast)
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(self := args[0], cls) and self.computed is None and not kwargs:
            if func in _KNOWN_PROPERTIES:
                return super().__torch_function__(func, types, args)
            if _acts_on_each_token(getattr(func, "__name__", ""), rest := args[1:]):
                with self.autocast():
                    return cls.of(self.head, self.hidden, (*self.steps, lambda logits: func(logits, *rest)))
        args, kwargs = tree_map_only(cls, cls.compute, (args, kwargs or {}))
        return func(*args, **kwargs)

    def compute(self) -> Tensor:
        if self.computed is None:
            with self.autocast():
                self.computed = _apply(self.steps, self.head(self.hidden))
        return self.computed

    def inside_head(self, use: Use) -> Tensor:
        """Return `use(projection, hidden)`, which runs while the head has its whole weights."""
        head, steps, autocast, results = self.head, self.steps, self.autocast, []

        def forward(project: Step, hidden: Tensor) -> Tensor:
            def logits_of(chunk: Tensor) -> Tensor:
                with autocast():
                    return _apply(steps, project(chunk))

            results.append(use(Projection(head, logits_of), hidden))
            return results[0]

        if not (owners := _hook_owners(head) & {_FSDP, _ZERO}):
            return forward(head, self.hidden)
        # These communicate at each call, and ranks have different numbers of chunks. So all go inside one call.
        with Patches() as patches:
            patches.set(head, "forward", partial(forward, head.forward))
            output = head(self.hidden)
        return results[0] if _FSDP in owners else output  # FSDP has hooked it, but returns it rounded to its dtype


def with_projection(logits: Tensor, use: Use) -> Tensor:
    """Return `use(projection, hidden)`, where `projection` gives the logits of any tokens of `hidden`."""
    if isinstance(logits, DeferredLogits):
        if logits.computed is None:
            return logits.inside_head(use)
        logits = logits.computed
    return use(Projection(nn.Identity(), Tensor.clone), logits)


def cross_entropy(logits: Tensor, labels: Tensor, *, ignore_index: int, summed: bool) -> Tensor:
    """Of deferred or real logits, in fp32: the sum over the tokens, or each token's, 0 where ignored."""
    if isinstance(logits, DeferredLogits):
        if logits.computed is None and logits.hidden.shape[:-1] == labels.shape:
            score = partial(chunked_cross_entropy, labels=labels, ignore_index=ignore_index, summed=summed)
            with logits.autocast():
                return logits.inside_head(lambda each, hidden: score(each.head, each.logits_of, hidden))
        logits = logits.compute()
    losses = nn.functional.cross_entropy(
        logits.float().flatten(0, -2),
        labels.flatten().to(logits.device),
        ignore_index=ignore_index,
        reduction="sum" if summed else "none",
    )
    return losses if summed else losses.view(labels.shape)


class _DeferringHead:
    """Takes the head's place in its model. The head itself is not called, so FSDP does not gather it twice."""

    def __init__(self, head: nn.Module) -> None:
        self._head = head

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        call = current_call()  # another thread may be in the model too
        is_wanted = call is not None and call.deferred is not None and not torch.compiler.is_compiling()
        if args or kwargs or isinstance(hidden, DTensor) or not is_wanted:
            return self._head(hidden, *args, **kwargs)
        return DeferredLogits.of(self._head, hidden)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


def defer_head(model: Any) -> Patches:
    """Until the patches are undone, the model's head returns `DeferredLogits`, if it can be run in chunks."""
    head, patches = model.get_output_embeddings(), Patches()
    for name, child in model.named_children():
        if child is head and name not in vars(model) and _can_chunk(head):
            patches.set(model, name, _DeferringHead(head))  # it hides the submodule, which stays registered
    return patches


def _can_chunk(head: nn.Module) -> bool:
    """An unknown hook may expect all tokens at once, or communicate at each call."""
    # The chunks give gradients to parameters only. FSDP1 lends a module its weights as plain attributes.
    if any(isinstance(x, Tensor) and x.requires_grad for module in head.modules() for x in vars(module).values()):
        return False
    inner = set().union(*(_hook_owners(module) for module in head.modules() if module is not head))
    is_fsdp1 = type(head).__module__.startswith(_FSDP) and not _hook_owners(head)
    is_known = _hook_owners(head) in (set(), {_FSDP}, {_TENSOR_PARALLEL}, {_ZERO})
    return not is_fsdp1 and inner <= {_TENSOR_PARALLEL} and is_known


def _hook_owners(module: nn.Module) -> set[str]:
    owners = {".".join((getattr(hook, "__module__", None) or "").split(".")[:3]) for hook in compat.hooks_on(module)}
    owners = {_ZERO if owner.startswith("deepspeed.") else owner for owner in owners}  # some are behind its decorators
    return owners - {"cp_kernels.model.streams"}


def _acts_on_each_token(name: str, operands: tuple[Any, ...]) -> bool:
    if name == "__getitem__":  # of the vocabulary, as in logits[..., :size]
        index = operands[0]
        return isinstance(index, tuple) and len(index) == 2 and index[0] is ... and isinstance(index[1], slice)
    return name in _POINTWISE and all(isinstance(operand, int | float) for operand in operands)


def _apply(steps: tuple[Step, ...], logits: Tensor) -> Tensor:
    for step in steps:
        logits = step(logits)
    return logits
