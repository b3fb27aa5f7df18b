"""TRL: which of its trainers are exact, and how. This imports nothing of TRL's, so it serves any trainer."""

from typing import Any

from torch import nn

_SHARING_BATCHES = ("SFTTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer")
_TAKING_TURNS = ("GRPOTrainer", "RLOOTrainer")


def takes_turns(trainer: Any) -> bool:
    """Whether each rank keeps its own batch. Raises for a trainer of TRL's that is not known to be exact."""
    nearest = next((cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")), None)
    if nearest is None:
        return False
    known = (*_SHARING_BATCHES, *_TAKING_TURNS)
    if nearest.__name__ not in known or not nearest.__module__.startswith("trl.trainer."):
        raise NotImplementedError(
            f"parallelize does not support {nearest.__module__}.{nearest.__name__}; of TRL's trainers it supports "
            f"{', '.join(known)}"
        )
    return nearest.__name__ in _TAKING_TURNS


def models_of(trainer: Any) -> list[nn.Module]:
    """The model, and the reference model if there is one."""
    reference = getattr(trainer, "ref_model", None)
    return [trainer.model, reference] if isinstance(reference, nn.Module) else [trainer.model]
