"""The vendors' attention kernels, from `tests.blocks.stand_ins`, and torch's predicates for them.

Each call of an aten op also goes through torch's own shape function. That must accept it and agree on the results'
shapes and dtypes, and it decides their strides. Only cuDNN's variable-length ops have none.
"""

import inspect
import sys
from functools import partial, wraps
from types import ModuleType

import torch
from torch._meta_registrations import meta__efficient_attention_backward
from torch.utils._pytree import tree_map_only

from tests.blocks import stand_ins
from tests.blocks.flash_signatures import RELEASES
from tests.simulator.aten import op_named, run_kernel
from tests.simulator.timeline import TIMELINE

_HALF = (torch.float16, torch.bfloat16)
_LACKS_OUT = "out" not in inspect.signature(meta__efficient_attention_backward).parameters  # as in torch 2.13


def aten_kernels():
    stand_ins_by_op = {f"aten::{op}": stand_in for ops in stand_ins._ATEN.values() for op, stand_in in ops.items()}
    return {name: partial(_aten_kernel, name, stand_in) for name, stand_in in stand_ins_by_op.items()}


def install(model, cudnn_version, packages):
    """`packages` are keys of `RELEASES`. Any other flash-attn is hidden, since a real one would need a driver."""
    torch.backends.cudnn.version = lambda: cudnn_version
    torch._C._can_use_cudnn_attention = partial(_can_use_cudnn, model)
    torch._C._can_use_flash_attention = _can_use_flash
    torch._C._can_use_mem_efficient_attention = _can_use_efficient

    sys.modules.update(dict.fromkeys(module for module, _ in RELEASES.values()))
    for name, functions in map(RELEASES.get, packages):
        module = sys.modules[name] = ModuleType(name)
        for function, parameters in functions.items():
            stand_in = stand_ins._with_signature(stand_ins._package_function(name, function), parameters)
            setattr(module, function, _package_kernel(f"{name}::{function}", stand_in))


def _aten_kernel(name, stand_in, *args, **kwargs):
    op = op_named(name)
    arguments = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return run_kernel(name, partial(as_torch_describes, op, stand_in, args, kwargs), arguments)


def as_torch_describes(op, stand_in, args, kwargs):
    """The results of the stand-in, in the strides that the op's shape function gives them."""
    results = list(stand_in(*args, **kwargs))
    if not op.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
        return tuple(results)
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
    shape_function = op
    if op.name() == "aten::_efficient_attention_backward" and _LACKS_OUT:
        shape_function, meta_args, meta_kwargs = meta__efficient_attention_backward, meta_args[:5] + meta_args[6:], {}
    used = 3 if "backward" in op.name() else 2  # the gradients, or out and lse
    for index, described in enumerate(shape_function(*meta_args, **meta_kwargs)[:used]):
        if (results[index].shape, results[index].dtype) == (described.shape, described.dtype):
            results[index] = torch.empty_like(described, device="cpu").copy_(results[index])
        else:
            TIMELINE.fault(f"{op}'s stand-in gave {_on_meta(results[index])}, and its shape function {described}")
    return tuple(results)


def _on_meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _package_kernel(name, stand_in):
    @wraps(stand_in)
    def kernel(*args, **kwargs):
        arguments = inspect.signature(stand_in).bind(*args, **kwargs).arguments
        return run_kernel(name, partial(stand_in, *args, **kwargs), arguments, written=("dq", "dk", "dv"))

    return kernel


def _head_sizes(call):
    return call.query.shape[3], call.value.shape[3]


def _can_use_cudnn(model, call, debug=False):
    sizes, training = _head_sizes(call), call.query.requires_grad
    fits = max(sizes) <= (256 if model.major == 9 else 128) or (model.major == 10 and sizes == (192, 128))
    varies = training and torch.are_deterministic_algorithms_enabled()
    return call.query.dtype in _HALF and fits and not any(size % 8 for size in sizes) and not varies


def _can_use_flash(call, debug=False):
    head_dim, value_dim = _head_sizes(call)
    return call.query.dtype in _HALF and head_dim == value_dim <= 256 and call.attn_mask is None


def _can_use_efficient(call, debug=False):
    is_aligned = not any(size * call.query.element_size() % 16 for size in _head_sizes(call))
    return call.query.dtype in (*_HALF, torch.float32) and is_aligned
