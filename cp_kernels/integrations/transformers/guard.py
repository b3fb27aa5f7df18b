"""Making sure that each attention of a sharded call gets the sharding, which travels in its mask."""

from typing import Any

from torch import nn

from cp_kernels.integrations.lost_sharding import KeyWatch

_GUARD = "_cp_guard"


class Guard:
    """A recomputed layer is not watched, since it repeats a forward that was."""

    def __init__(self) -> None:
        self.sharded = False  # whether the decoder is running on this rank's tokens
        self.decoding: Any = None  # a `Decoding`, while the decoder runs on a sharded cache
        self.keys = KeyWatch()

    def place(self, decoder: nn.Module) -> None:
        """On the attention modules that it is not on yet."""
        for module in decoder.modules():
            if hasattr(module, "is_causal") and vars(module).get(_GUARD) is not self:
                vars(module)[_GUARD] = self
                self.keys.watch(module)
                module.register_forward_hook(self._leave, prepend=True)

    def attending(self, module: nn.Module, has_sharding: bool) -> None:
        self.keys.take()
        if not has_sharding and self.sharded:
            raise RuntimeError(
                f"{type(module).__name__} would see only this rank's keys: a hook or a patch replaced its "
                "attention_mask, which carries the sharding. accelerate's cp_size does that; leave it at 1. Otherwise "
                "pass the mask on unchanged, or call the model inside cp_kernels.unsharded(model)"
            )

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self.keys.take() and (self.sharded or self.decoding is not None):
            raise RuntimeError(
                f'{type(module).__name__} saw only this rank\'s keys: it made them, but never called "cp_triton". '
                "Remove the patch on its forward, or call the model inside cp_kernels.unsharded(model)"
            )


def guard_of(module: nn.Module) -> Guard | None:
    return getattr(module, _GUARD, None)
