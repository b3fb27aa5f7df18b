"""Everything that this package takes from torchtitan, which promises no stable API. Read in torchtitan 0.4."""

from importlib.metadata import version

import torch

from cp_kernels.integrations.compat import calling_modules

try:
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
except ImportError as error:
    raise ImportError(
        f"cp_kernels needs the context-parallel attention of torchtitan 0.4, and could not import it from torchtitan "
        f"{version('torchtitan')} on torch {torch.__version__} ({error}); install torchtitan 0.4 and the torch that it "
        "needs"
    ) from error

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
