"""Everything that relies on TRL's private API."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from cp_kernels.model.hosts import is_instance
from cp_kernels.patches import Patches
from cp_kernels.private_api import PrivateApi

ROLLOUTS = PrivateApi("trl", "parallelizing GRPO and RLOO", ("trl.trainer.utils:add_fused_lm_head",))
_SCORE = "_get_per_token_logps_and_entropies"  # the only place where GRPO and RLOO call a model outside generation
DISTILLATION = PrivateApi(
    "trl",
    "parallelizing DistillationTrainer",
    ("trl.trainer.distillation_trainer:_chunked_divergence_loss",),
)


def check_private_api(trainer: Any) -> None:
    ROLLOUTS.require()
    ROLLOUTS.require_on(trainer, _SCORE)


def route_scoring(trainer: Any, patches: Patches, call: Callable[..., Any]) -> None:
    """From now on the trainer scores tokens with `call(model, **inputs)` in place of `model(**inputs)`."""
    patches.wrap(trainer, _SCORE, lambda score, model, *args, **kwargs: score(partial(call, model), *args, **kwargs))


def redirects(trainer: Any) -> bool:
    """Whether it is a `DistillationTrainer`, which runs its own methods as its models' forwards."""
    return is_instance(trainer, "trl.trainer.distillation_trainer", "DistillationTrainer")


def check_redirection(trainer: Any) -> None:
    if redirects(trainer):
        DISTILLATION.require()
        DISTILLATION.require_on(trainer, "_forward_redirection")


def wrap_redirection(trainer: Any, patches: Patches, redirect: Callable[..., Any]) -> None:
    """From now on it calls `redirect(stock, wrapper, model, method, ...)`."""
    patches.set(trainer, "_forward_redirection", partial(redirect, trainer._forward_redirection))


def wrap_divergence(patches: Patches, wrapper: Callable[..., Any]) -> None:
    """Its loss takes the student's and the teacher's hidden states and heads, and the tokens' mask."""
    patches.wrap(import_module("trl.trainer.distillation_trainer"), "_chunked_divergence_loss", wrapper)
