"""Everything that relies on TRL's private API."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cp_kernels.patches import Patches
from cp_kernels.private_api import PrivateApi

ROLLOUTS = PrivateApi("trl", "parallelizing GRPO and RLOO", ("trl.trainer.utils:add_fused_lm_head",))
_SCORE = "_get_per_token_logps_and_entropies"  # the only place where GRPO and RLOO call a model outside generation


def check_private_api(trainer: Any) -> None:
    ROLLOUTS.require()
    ROLLOUTS.require_on(trainer, _SCORE)


def route_scoring(trainer: Any, patches: Patches, call: Callable[..., Any]) -> None:
    """From now on the trainer scores tokens with `call(model, **inputs)` in place of `model(**inputs)`."""
    patches.wrap(trainer, _SCORE, lambda score, model, *args, **kwargs: score(partial(call, model), *args, **kwargs))
