"""The private API of torch that the integrations of all hosts rely on."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from cp_kernels.compat import assume_constant_result
from cp_kernels.private_api import PrivateApi, names_in

_FSDP = "torch.distributed.fsdp._fully_shard"

SDPA = PrivateApi("torch", "noticing torch's context parallelism", ("torch._C:_nn.scaled_dot_product_attention",))
COMPILED_ORDER = PrivateApi(
    "torch",
    "training a compiled parallel model",
    (
        "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
        *names_in("torch._inductor.config", "reorder_for_peak_memory", "reorder_for_locality"),
    ),
    instead="leave torch.compile off",
)
WEIGHTS = PrivateApi(
    "torch",
    "comparing the ranks' weights",
    (
        *names_in("torch.nn", "Module()._parameters", "Module()._buffers", "Module()._non_persistent_buffers_set"),
        # It writes the list that `ignored_by_ddp` reads, which most models lack.
        "torch.nn.parallel:DistributedDataParallel._set_params_and_buffers_to_ignore_for_model",
    ),
)
ACTIVE_DDP = PrivateApi(
    "torch",
    'training with grad_reduction="sum"',
    ("torch.nn.parallel:DistributedDataParallel._get_active_ddp_module",),
    instead="call cp_kernels.parallelize with its default",
)
FSDP = PrivateApi(
    "torch",
    "a parallel model under FSDP2",
    (
        *names_in("torch.distributed._composable_state", "_get_module_state", "_module_state_mapping"),
        *names_in(
            f"{_FSDP}._fsdp_param_group", "FSDPParamGroup.post_backward", "FSDPParamGroup._register_post_backward_hook"
        ),
        f"{_FSDP}._fsdp_param:FSDPParam.unsharded_param",
        f"{_FSDP}._fsdp_state:FSDPState",
    ),
    instead="use DDP",
)

_SDPA = SDPA.lookup("torch._C:_nn.scaled_dot_product_attention")
_PROBES = ("_forward_metadata_inference", "_shape_inference")  # the second is torch 2.9's
_SDPA_REPLACERS = ("torch.distributed.tensor.experimental", "cp_kernels.integrations.torch_api")

# Who is calling


def calling_modules() -> set[str]:
    return {frame.f_globals.get("__name__") or "" for frame in _frames()}


def is_pipeline_probing() -> bool:
    """Whether a pipeline stage is running its module only to learn the shapes of the outputs."""
    return any(
        frame.f_code.co_name in _PROBES and frame.f_globals.get("__name__") == "torch.distributed.pipelining.stage"
        for frame in _frames()
    )


@SDPA.guard
def in_torch_context_parallel() -> bool:
    """Whether torch's context parallelism has replaced SDPA, with its own ring or with ours."""
    function = functional.scaled_dot_product_attention
    return function is not _SDPA and (getattr(function, "__module__", None) or "").startswith(_SDPA_REPLACERS)


@ACTIVE_DDP.guard
def in_ddp_forward() -> bool:
    return DistributedDataParallel._get_active_ddp_module() is not None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


# The compiler


@assume_constant_result
def keep_compiled_order() -> None:
    """Make Inductor keep the order of the forward graph that is being traced. Other graphs are unaffected."""
    COMPILED_ORDER.require()
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._inductor import config

    output: Any = InstructionTranslator.current_tx().output
    compile_graph = output.call_user_compiler

    def in_order(*args: Any, **kwargs: Any) -> Any:
        with config.patch(reorder_for_peak_memory=False, reorder_for_locality=False):
            return compile_graph(*args, **kwargs)

    output.call_user_compiler = in_order


# Weights


@WEIGHTS.guard
def own_weights(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that this very module puts in a state dict."""
    found = {**module._parameters, **module._buffers}
    return {name: x for name, x in found.items() if x is not None and name not in module._non_persistent_buffers_set}


@WEIGHTS.guard
def ignored_by_ddp(model: nn.Module) -> set[str]:
    """The weights that are declared to be each rank's own."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def is_fsdp_managed(module: nn.Module) -> bool:
    if _is_fully_sharded(module) and any(hasattr(weight, "device_mesh") for weight in module.parameters()):
        FSDP.require_on(module, "_is_fsdp_managed_module")  # or FSDP would go unnoticed
    return module.__dict__.get("_is_fsdp_managed_module", False)


def _is_fully_sharded(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


# FSDP2's groups of parameters


def fsdp_groups(modules: set[nn.Module]) -> list[Any]:
    """Those that hold a parameter of these modules. `fully_shard` may have been applied to a wrapper around them."""
    FSDP.require()
    from torch.distributed._composable_state import _get_module_state, _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    groups: list[Any] = []
    for state in map(_get_module_state, list(_module_state_mapping)):
        if isinstance(state, FSDPState):
            groups += _groups_of(state)
    return [group for group in groups if any(p._module_info.module in modules for p in group.fsdp_params)]


def _groups_of(state: Any) -> list[Any]:
    """The fields of FSDP's objects have no importable names, so they are checked here, on one of each kind."""
    if hasattr(state, "_fsdp_param_groups"):
        groups = state._fsdp_param_groups
    else:  # torch 2.9 has one at most
        FSDP.require_on(state, "_fsdp_param_group")
        groups = [state._fsdp_param_group] if state._fsdp_param_group else []
    for group in groups:
        FSDP.require_on(group, "fsdp_params", "reduce_grads", "mesh_info", "device", "device_handle", "comm_ctx")
        for parameter in group.fsdp_params[:1]:
            FSDP.require_on(parameter, "_module_info", "sharded_param")
            if not _autograd_accumulates(parameter):
                FSDP.require_on(parameter, "accumulate_unsharded_grad_if_needed", "to_accumulated_grad_if_needed")
    return groups


def before_fsdp_reduces(group: Any, callback: Any) -> None:
    """From now on `callback(group)` runs before this group's gradients are reduced. Only the first call counts."""
    if "post_backward" in vars(group):
        return
    reduce = group.post_backward

    def post_backward(*args: Any) -> None:
        if group.reduce_grads:
            callback(group)
        reduce(*args)

    group.post_backward = post_backward


def around_fsdp_inputs(group: Any, unwrap: Any) -> None:
    """From now on the autograd function that FSDP puts on a module's inputs gets them unwrapped."""
    if "_register_post_backward_hook" in vars(group):
        return
    register = group._register_post_backward_hook

    def register_unwrapped(*inputs: Any) -> Any:
        plain, wrap = unwrap(inputs)
        return wrap(register(*plain))

    group._register_post_backward_hook = register_unwrapped


def fsdp_has_gradients(group: Any) -> list[bool]:
    """For each trainable parameter."""
    return [_has_accumulated(p) or p.unsharded_param.grad is not None for p in _trainable(group)]


def fsdp_add_zero_gradients(group: Any, wanted: list[bool]) -> None:
    for parameter, is_wanted in zip(_trainable(group), wanted, strict=True):
        if is_wanted:
            weight = parameter.unsharded_param
            weight.grad = torch.zeros_like(weight, dtype=getattr(weight, "grad_dtype", None))  # torch 2.9 has none


def fsdp_unify_gradient_dtypes(group: Any) -> None:
    """FSDP reduces one dtype, but widens only the gradients that an earlier micro-batch reached."""
    if any(map(_has_accumulated, group.fsdp_params)):
        for parameter in _trainable(group):
            parameter.accumulate_unsharded_grad_if_needed()
            parameter.to_accumulated_grad_if_needed()


def fsdp_process_groups(group: Any) -> list[dist.ProcessGroup]:
    found = (getattr(group.mesh_info, name, None) for name in ("shard_process_group", "replicate_process_group"))
    return [each for each in found if each is not None and each.size() > 1]


def on_fsdp_reduction_stream(group: Any) -> AbstractContextManager[Any]:
    return group.device_handle.stream(group.comm_ctx.reduce_scatter_stream)


def _autograd_accumulates(parameter: Any) -> bool:
    """Later releases leave a wider gradient in `.grad`, and keep no tensor of their own."""
    return hasattr(type(parameter), "unsharded_grad_dtype")


def _has_accumulated(parameter: Any) -> bool:
    return not _autograd_accumulates(parameter) and parameter.unsharded_accumulated_grad is not None


def _trainable(group: Any) -> list[Any]:
    """A group that has never run has no unsharded parameters, and the property then raises AttributeError."""
    return [p for p in group.fsdp_params if hasattr(p, "unsharded_param") and p.sharded_param.requires_grad]
