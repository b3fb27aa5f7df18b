"""FSDP2 when the ranks' tokens reach different parameters, as in a mixture of experts.

It reduces only the gradients that exist, so the ranks would send buffers of different layouts. Its own switch,
`set_reduce_scatter_unused_params`, also gives zeros to a parameter that no rank used, which an optimizer then decays.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from cp_kernels.integrations import compat
from cp_kernels.sharded_tensor import unwrap


def reduce_the_same_parameters(model: nn.Module) -> None:
    """From now on, a parameter that only some ranks reached gets a gradient of zeros on the others."""
    if managed := {module for module in model.modules() if compat.is_fsdp_managed(module)}:
        for group in compat.fsdp_groups(managed):
            compat.before_fsdp_reduces(group, _fill_gradients)


def pass_sharded_tensors(model: nn.Module) -> None:
    """From now on FSDP finds the gradients of sharded inputs, by which it frees each block after its backward."""
    if managed := {module for module in model.modules() if compat.is_fsdp_managed(module)}:
        for group in compat.fsdp_groups(managed):
            compat.around_fsdp_inputs(group, unwrap)


@torch.no_grad()
def _fill_gradients(group: Any) -> None:
    """Only a rank that lacks a gradient reads the answer, so the others never wait for the device."""
    here = compat.fsdp_has_gradients(group)
    if not here:
        return
    with compat.on_fsdp_reduction_stream(group):
        if all(here):
            holders = torch.ones(len(here), dtype=torch.int32, device=group.device)
        else:
            holders = torch.tensor(here, dtype=torch.int32, device=group.device)
        for process_group in compat.fsdp_process_groups(group):
            dist.all_reduce(holders, group=process_group)
        anywhere = here if all(here) else holders.tolist()
    compat.fsdp_add_zero_gradients(group, [bool(count) and not own for count, own in zip(anywhere, here, strict=True)])
    compat.fsdp_unify_gradient_dtypes(group)
