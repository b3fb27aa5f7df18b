"""Everything that relies on TRL's private API. Read in TRL 1.20."""

from collections.abc import Callable
from functools import partial
from typing import Any

from trl.trainer import utils

from cp_kernels.integrations.host_api import require_attributes
from cp_kernels.integrations.trainer.compat import wrap

_SCORE = "_get_per_token_logps_and_entropies"  # the only place where GRPO and RLOO call a model outside generation


def check_private_api(trainer: Any) -> None:
    require_attributes("trl", trainer, _SCORE)
    require_attributes("trl", utils, "add_fused_lm_head")


def route_scoring(trainer: Any, call: Callable[..., Any]) -> None:
    """From now on the trainer scores tokens with `call(model, **inputs)` in place of `model(**inputs)`."""
    wrap(trainer, _SCORE, lambda score, model, *args, **kwargs: score(partial(call, model), *args, **kwargs))
