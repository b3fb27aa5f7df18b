"""The private API of DDP and FSDP that a parallelized model relies on."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cp_kernels.patches import Patches
from cp_kernels.private_api import PrivateApi, names_in

_FSDP = "torch.distributed.fsdp._fully_shard"

GRADIENTS = PrivateApi(
    "torch",
    "a parallel model's gradients",
    (
        *names_in("torch.nn.parallel", "DistributedDataParallel._pre_forward", "DistributedDataParallel._post_forward"),
        "torch:Tensor._base",
    ),
)
IGNORED = PrivateApi(
    "torch",
    "a parallel model",
    # It writes the list that `ignored_by_ddp` reads, which most models lack.
    ("torch.nn.parallel:DistributedDataParallel._set_params_and_buffers_to_ignore_for_model",),
)
FSDP = PrivateApi(
    "torch",
    "a parallel model under FSDP2",
    (
        *names_in("torch.distributed._composable_state", "_get_module_state", "_module_state_mapping"),
        *names_in(
            f"{_FSDP}._fsdp_param_group", "FSDPParamGroup.post_backward", "FSDPParamGroup._register_post_backward_hook"
        ),
        *names_in(f"{_FSDP}._fsdp_param_group", "FSDPParamGroup.unshard", "FSDPParamGroup.is_unsharded"),
        f"{_FSDP}._fsdp_param:FSDPParam.unsharded_param",
        f"{_FSDP}._fsdp_state:FSDPState",
    ),
    instead="use DDP",
)
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
FSDP1 = PrivateApi("torch", "a parallel model beside FSDP1", (f"{_FSDP1}:_post_forward",))


# DDP


@GRADIENTS.guard
def around_ddp_forwards(patches: Patches, before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
    """Make every DDP call `before(ddp)` and `after(ddp)` around its forward, also the one behind `replicate`."""

    def pre_forward(stock: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        untraced(ddp)
        return stock(ddp, *args, **kwargs)

    def post_forward(stock: Callable[..., Any], ddp: Any, output: Any) -> Any:
        after(ddp)
        return stock(ddp, output)

    untraced = torch.compiler.disable(before)
    patches.wrap(DistributedDataParallel, "_pre_forward", pre_forward)
    patches.wrap(DistributedDataParallel, "_post_forward", torch.compiler.disable(post_forward))


def ddp_parameters(ddp: Any) -> list[Tensor]:
    GRADIENTS.require_on(ddp, "_module_parameters", "_comm_hooks")
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def add_ddp_hook(ddp: Any, state: object, hook: Callable[..., Any]) -> bool:
    """Return False if it has a communication hook already."""
    if ddp._comm_hooks:
        return False
    try:
        ddp.register_comm_hook(state, hook)
    except RuntimeError:  # a built-in one
        return False
    return True


def ignored_by_ddp(module: nn.Module) -> Any:
    """Return the names of the weights that are declared to be each rank's own."""
    return vars(module).get("_ddp_params_and_buffers_to_ignore", ())


# FSDP


def is_fsdp1_imported() -> bool:
    return _FSDP1 in sys.modules


@FSDP1.guard
def after_fsdp1_forwards(patches: Patches, callback: Callable[[nn.Module, set[int]], None]) -> None:
    """Make every FSDP1 wrapper pass itself and its ranks when its forward ends. A hybrid is taken to span all."""

    def post_forward(stock: Callable[..., Any], wrapper: Any, *args: Any) -> Any:
        if "HYBRID" not in wrapper.sharding_strategy.name:
            callback(wrapper, set(dist.get_process_group_ranks(wrapper.process_group)))
        return stock(wrapper, *args)

    patches.wrap(sys.modules[_FSDP1], "_post_forward", torch.compiler.disable(post_forward))


def is_in_fsdp1(parameter: Tensor) -> bool:
    """Return whether FSDP1 owns it. During a forward, FSDP1's modules hold views of one flat parameter."""
    owner = parameter if parameter._base is None else parameter._base
    return hasattr(parameter, "_fsdp_flattened") or hasattr(owner, "_is_flat_param")


def is_fsdp_managed(module: nn.Module) -> bool:
    if type(module).__name__.startswith("FSDP") and _is_fully_sharded(module):
        FSDP.require_on(module, "_is_fsdp_managed_module")  # or FSDP would go unnoticed
    return module.__dict__.get("_is_fsdp_managed_module", False)


def _is_fully_sharded(module: nn.Module) -> bool:
    is_wrapped = isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))
    return is_wrapped and any(hasattr(weight, "device_mesh") for weight in module.parameters())


def fsdp_groups(modules: set[nn.Module]) -> list[Any]:
    """Return FSDP2's groups that hold a parameter of these modules. A wrapper around them may own one."""
    FSDP.require()
    from torch.distributed._composable_state import _get_module_state, _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    groups: list[Any] = []
    for state in map(_get_module_state, list(_module_state_mapping)):
        if isinstance(state, FSDPState):
            groups += _groups_of(state)
    return [group for group in groups if any(p._module_info.module in modules for p in group.fsdp_params)]


def _groups_of(state: Any) -> list[Any]:
    """Return an FSDP state's parameter groups. Their private fields have no importable names, so check them here."""
    if hasattr(state, "_fsdp_param_groups"):
        groups = state._fsdp_param_groups
    else:  # torch 2.9 has one at most
        FSDP.require_on(state, "_fsdp_param_group")
        groups = [state._fsdp_param_group] if state._fsdp_param_group else []
    for group in groups:
        FSDP.require_on(group, "fsdp_params", "reduce_grads", "mesh_info", "_all_reduce_hook")
        for parameter in group.fsdp_params[:1]:
            FSDP.require_on(parameter, "_module_info", "sharded_param")
            if not _autograd_accumulates(parameter):
                FSDP.require_on(parameter, "accumulate_unsharded_grad_if_needed", "to_accumulated_grad_if_needed")
    return groups


def fsdp_parameters(group: Any) -> list[tuple[Tensor, Tensor]]:
    """Return each parameter as its module holds it now, and this rank's shard of it."""
    return [(getattr(p._module_info.module, p._module_info.param_name), p.sharded_param) for p in group.fsdp_params]


def fsdp_unsharded_parameters(group: Any) -> list[Tensor]:
    return [parameter.unsharded_param for parameter in _trainable(group)]


def fsdp_ranks(group: Any) -> set[int]:
    return set(group.mesh_info.mesh.mesh.flatten().tolist())


def is_joined(group: Any) -> bool:
    return "post_backward" in vars(group)


def before_fsdp_gathers(group: Any, patches: Patches, callback: Callable[[], None]) -> None:
    """Make `callback()` run before this group's parameters are gathered. A second call changes nothing."""

    def unshard(gather: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not group.is_unsharded:
            callback()
        gather(*args, **kwargs)

    if "unshard" not in vars(group):
        patches.wrap(group, "unshard", unshard)


def before_fsdp_reduces(group: Any, patches: Patches, callback: Callable[[Any], None]) -> None:
    """Make `callback(group)` run before this group's gradients are reduced."""

    def post_backward(reduce: Callable[..., None], *args: Any) -> None:
        if group.reduce_grads:
            callback(group)
        reduce(*args)

    patches.wrap(group, "post_backward", post_backward)


def after_fsdp_reduces(group: Any, patches: Patches, callback: Callable[[Tensor], None]) -> None:
    """Make `callback` change this rank's reduced shard, before any hook from `set_all_reduce_hook` does."""
    if getattr(group._all_reduce_hook, "func", None) is not _call_each:
        patches.set(group, "_all_reduce_hook", partial(_call_each, [callback, *filter(None, [group._all_reduce_hook])]))


def _call_each(hooks: list[Callable[[Tensor], None]], shard: Tensor) -> None:
    for hook in hooks:
        hook(shard)


def around_fsdp_inputs(group: Any, patches: Patches, unwrap: Any) -> None:
    """Unwrap sharded tensors for the autograd function on a module's inputs, by which FSDP frees it after backward."""

    def register_unwrapped(register: Callable[..., Any], *inputs: Any) -> Any:
        plain, wrap = unwrap(inputs)
        return wrap(register(*plain))

    patches.wrap(group, "_register_post_backward_hook", register_unwrapped)


def fsdp_has_gradients(group: Any) -> list[bool]:
    """Return whether each of the group's trainable parameters has a gradient."""
    return [_has_accumulated(p) or p.unsharded_param.grad is not None for p in _trainable(group)]


def fsdp_add_zero_gradients(group: Any, wanted: list[bool]) -> None:
    for parameter, is_wanted in zip(_trainable(group), wanted, strict=True):
        if is_wanted:
            weight = parameter.unsharded_param
            weight.grad = torch.zeros_like(weight, dtype=getattr(weight, "grad_dtype", None))  # torch 2.9 has none


def fsdp_unify_gradient_dtypes(group: Any) -> None:
    """Give the group's gradients one dtype. FSDP widens only those that an earlier micro-batch reached."""
    if any(map(_has_accumulated, group.fsdp_params)):
        for parameter in _trainable(group):
            parameter.accumulate_unsharded_grad_if_needed()
            parameter.to_accumulated_grad_if_needed()


def fsdp_process_groups(group: Any) -> list[dist.ProcessGroup]:
    found = (getattr(group.mesh_info, name, None) for name in ("shard_process_group", "replicate_process_group"))
    return [each for each in found if each is not None and each.size() > 1]


def _autograd_accumulates(parameter: Any) -> bool:
    """Return whether FSDP leaves a wider gradient in `.grad`, as later releases do, and not in a tensor of its own."""
    return hasattr(type(parameter), "unsharded_grad_dtype")


def _has_accumulated(parameter: Any) -> bool:
    return not _autograd_accumulates(parameter) and parameter.unsharded_accumulated_grad is not None


def _trainable(group: Any) -> list[Any]:
    """Return the group's trainable parameters: none if it has never run, since they are then not unsharded."""
    return [p for p in group.fsdp_params if hasattr(p, "unsharded_param") and p.sharded_param.requires_grad]
