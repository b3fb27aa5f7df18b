"""The private API of torch that the integrations of all hosts rely on. Read in torch 2.13."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

_SDPA = torch._C._nn.scaled_dot_product_attention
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


def in_torch_context_parallel() -> bool:
    """Whether torch's context parallelism has replaced SDPA, with its own ring or with ours."""
    function = functional.scaled_dot_product_attention
    return function is not _SDPA and (getattr(function, "__module__", None) or "").startswith(_SDPA_REPLACERS)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


# The compiler


def keep_compiled_order() -> None:
    """Make Inductor keep the order of the forward graph that is being traced. Other graphs are unaffected."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._inductor import config

    output: Any = InstructionTranslator.current_tx().output
    compile_graph = output.call_user_compiler

    def in_order(*args: Any, **kwargs: Any) -> Any:
        with config.patch(reorder_for_peak_memory=False, reorder_for_locality=False):
            return compile_graph(*args, **kwargs)

    output.call_user_compiler = in_order


# What torch.compiler.assume_constant_result does, without importing the compiler.
keep_compiled_order._dynamo_marked_constant = True  # type: ignore[attr-defined]


# Weights


def own_weights(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that this very module puts in a state dict."""
    found = {**module._parameters, **module._buffers}
    return {name: x for name, x in found.items() if x is not None and name not in module._non_persistent_buffers_set}


def ignored_by_ddp(model: nn.Module) -> set[str]:
    """The weights that are declared to be each rank's own."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def is_fsdp_managed(module: nn.Module) -> bool:
    return module.__dict__.get("_is_fsdp_managed_module", False)


# FSDP2's groups of parameters


def fsdp_groups(modules: set[nn.Module]) -> list[Any]:
    """Those that hold a parameter of these modules. `fully_shard` may have been applied to a wrapper around them."""
    from torch.distributed._composable_state import _get_module_state, _module_state_mapping

    groups: list[Any] = []
    for state in map(_get_module_state, list(_module_state_mapping)):
        groups += getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [group for group in groups if group and any(p._module_info.module in modules for p in group.fsdp_params)]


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
    return [p.unsharded_accumulated_grad is not None or p.unsharded_param.grad is not None for p in _trainable(group)]


def fsdp_add_zero_gradients(group: Any, wanted: list[bool]) -> None:
    for parameter, is_wanted in zip(_trainable(group), wanted, strict=True):
        if is_wanted:
            parameter.unsharded_param.grad = torch.zeros_like(parameter.unsharded_param)


def fsdp_unify_gradient_dtypes(group: Any) -> None:
    """FSDP reduces one dtype, but widens only the gradients that an earlier micro-batch reached."""
    if any(parameter.unsharded_accumulated_grad is not None for parameter in group.fsdp_params):
        for parameter in _trainable(group):
            parameter.accumulate_unsharded_grad_if_needed()
            parameter.to_accumulated_grad_if_needed()


def fsdp_process_groups(group: Any) -> list[dist.ProcessGroup]:
    found = (getattr(group.mesh_info, name, None) for name in ("shard_process_group", "replicate_process_group"))
    return [each for each in found if each is not None and each.size() > 1]


def on_fsdp_reduction_stream(group: Any) -> AbstractContextManager[Any]:
    return group.device_handle.stream(group.comm_ctx.reduce_scatter_stream)


def _trainable(group: Any) -> list[Any]:
    """A group that has never run has no unsharded parameters."""
    return [p for p in group.fsdp_params if hasattr(p, "_unsharded_param") and p.sharded_param.requires_grad]
