"""Everything that this package takes from torchtitan, which promises no stable API."""
# ruff: noqa: E402

import torch
import torchtitan  # noqa: F401  # so that without it, the error is Python's own

from cp_kernels.model.compat import calling_modules
from cp_kernels.private_api import PrivateApi, names_in

_ATTENTION = "torchtitan.models.common.attention"

ATTENTION = PrivateApi(
    "torchtitan",
    "RingInnerAttention",
    (
        "torchtitan.config.transform:ContextParallelTransform",
        "torchtitan.distributed.spmd_types:spmd_mesh_group",
        "torchtitan.distributed.cuda_graph:__name__",
        f"{_ATTENTION}.cp_attention:AllGatherKVFlexInnerAttention",
        *names_in(
            _ATTENTION,
            "FlexInnerAttention",
            "InnerAttention",
            "SlidingWindowFlexInnerAttention",
            "VarlenInnerAttention",
        ),
    ),
    instead="install the torch that this torchtitan needs",
)
ATTENTION.require()  # the integration's classes derive from these, and only its user imports it

from torchtitan.config.transform import ContextParallelTransform
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common.attention import (
    FlexInnerAttention,
    InnerAttention,
    SlidingWindowFlexInnerAttention,
    VarlenInnerAttention,
)

# Its load balancers accept only the attentions that derive from this one.
from torchtitan.models.common.attention.cp_attention import AllGatherKVFlexInnerAttention as BalancedAttention

__all__ = [
    "BalancedAttention",
    "ContextParallelTransform",
    "FlexInnerAttention",
    "InnerAttention",
    "SlidingWindowFlexInnerAttention",
    "VarlenInnerAttention",
    "in_cuda_graph",
    "spmd_mesh_group",
]


def in_cuda_graph() -> bool:
    """Also during the steps that warm up before the capture."""
    return not torch.compiler.is_compiling() and "torchtitan.distributed.cuda_graph" in calling_modules()
