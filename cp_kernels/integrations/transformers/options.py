"""Getting the options of `parallelize` to the attentions whose masks do not carry them.

Those run on whole sequences: in `generate` and `unsharded`, with fewer tokens than ranks, and outside the decoder.
"""

from typing import Any

from torch import nn

from cp_kernels.integrations.state import Parallelism

_OWNER = "_cp_owner"


def share_options(model: nn.Module, parallelism: Parallelism) -> None:
    """With every module, since any may pass itself to the attention function."""
    for module in model.modules():
        vars(module)[_OWNER] = parallelism


def options_of(module: nn.Module) -> dict[str, Any]:
    owner = getattr(module, _OWNER, None)
    return {} if owner is None else owner.options
