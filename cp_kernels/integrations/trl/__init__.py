"""TRL: which of its trainers are exact, and how. This imports nothing of TRL's, so it serves any trainer."""

from enum import Enum
from typing import Any

from torch import nn


class Kind(Enum):
    PLAIN = 0  # a group shares each batch
    DISTILLING = 1  # it also samples that batch, and has a teacher
    OWN_BATCHES = 2  # each rank keeps its own batch


_KINDS = {
    **dict.fromkeys(("SFTTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer"), Kind.PLAIN),
    **dict.fromkeys(
        ("DistillationTrainer", "GKDTrainer", "GOLDTrainer", "IWOPDTrainer", "SDFTTrainer"), Kind.DISTILLING
    ),
    **dict.fromkeys(("GRPOTrainer", "RLOOTrainer"), Kind.OWN_BATCHES),
}


def kind_of(trainer: Any) -> Kind:
    """Return how the trainer is parallelized. Raise for one of TRL's that is not known to be exact."""
    nearest = next((cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")), None)
    if nearest is None:
        return Kind.PLAIN
    kind = _KINDS.get(nearest.__name__)
    # An experimental trainer may have the name of a stable one, and other code.
    if kind is None or not (kind is Kind.DISTILLING or nearest.__module__.startswith("trl.trainer.")):
        raise NotImplementedError(
            f"parallelize does not support {nearest.__module__}.{nearest.__name__}; of TRL's trainers it supports "
            f"{', '.join(_KINDS)}"
        )
    return kind


def models_of(trainer: Any) -> list[nn.Module]:
    """Return the model, then its reference model and its teachers, if it has any."""
    others = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model")]
    if not any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__):
        del others[1]  # a user's trainer may call its teacher in any way
    else:
        others += getattr(trainer, "teacher_models", {}).values()
    return list(dict.fromkeys([trainer.model, *(model for model in others if isinstance(model, nn.Module))]))
