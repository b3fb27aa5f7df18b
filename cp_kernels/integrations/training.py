"""The hosts that run the training loop: transformers' Trainer, with TRL's subclasses, and accelerate."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from cp_kernels.integrations import trl
from cp_kernels.model.hosts import Host, Settings, is_instance


class Training(Host):
    def parallelize(self, target: Any, settings: Settings) -> bool:
        if _is_trainer(target):
            if settings.accelerator is not None:
                raise ValueError("parallelize got a trainer and an accelerator; a trainer has its own, so leave it out")
            from cp_kernels.integrations.trainer import parallelize_trainer

            parallelize_trainer(target, settings)
        elif settings.accelerator is not None:
            from cp_kernels.integrations.accelerate import parallelize_loop

            parallelize_loop(target, settings)
        return _is_trainer(target) or settings.accelerator is not None

    def unparallelize(self, target: Any) -> None:
        if _is_trainer(target):
            from cp_kernels.integrations.trainer import unparallelize_trainer

            unparallelize_trainer(target)

    def offloaded(self, model: nn.Module) -> dict[int, Callable[[], Tensor]]:
        if "accelerate.hooks" not in sys.modules:
            return {}
        from cp_kernels.integrations.accelerate.compat import offloaded_weights

        return offloaded_weights(model)

    def models_of(self, target: Any) -> nn.Module | None:
        return nn.ModuleList(trl.models_of(target)) if _is_trainer(target) else None


def _is_trainer(value: object) -> bool:
    return is_instance(value, "transformers.trainer", "Trainer")
