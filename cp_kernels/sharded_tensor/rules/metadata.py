"""Questions about a tensor itself, its gradient or its memory."""

from typing import Any

from torch import Tensor

from cp_kernels.sharded_tensor import compat
from cp_kernels.sharded_tensor.dispatch import Op, name_of, rule
from cp_kernels.sharded_tensor.tensor import CUSTOM_FUNCTION, Wrapper, whole


@rule(
    """size dim ndimension numel nelement __len__ stride storage_offset is_contiguous element_size itemsize nbytes
    is_floating_point is_complex is_signed is_cuda is_cpu is_xpu is_mps is_meta is_nested is_sparse is_quantized layout
    get_device result_type is_same_size _base __hash__ __dir__""",
    query=True,
)
def of_the_whole(op: Op, *args: Any, **kwargs: Any) -> Any:
    """The strides are a contiguous tensor's, as a gathered one's would be."""
    with compat.without_subclasses():
        return op(*args, **kwargs)


@rule("requires_grad grad_fn is_leaf is_inference", query=True)
def of_the_rows(op: Op, x: Wrapper) -> Any:
    return op(x.local)


@rule("new_zeros new_ones new_empty new_full", query=True)
def new_tensor(op: Op, x: Wrapper, *args: Any, **kwargs: Any) -> Tensor:
    return op(x.local, *args, **kwargs)


@rule("register_hook", query=True)
def register_hook(op: Op, x: Wrapper, hook: Any) -> Any:
    """torch's own hooks, such as FSDP's, only want to know when the backward gets there."""
    if not getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch."):
        read_gradient(op)
    return op(x.local, hook)


@rule("retain_grad register_post_accumulate_grad_hook", query=True)
def read_gradient(op: Op, *_: Any) -> None:
    raise RuntimeError(
        f"{name_of(op)} on a sharded tensor would see only this rank's share of the gradient; put it on the model's "
        "inputs, outputs or parameters, or call the model inside cp_kernels.unsharded"
    )


@rule("as_strided as_strided_ as_strided_scatter", query=True)
def read_by_strides(op: Op, *_: Any, **__: Any) -> None:
    raise RuntimeError(
        f"{name_of(op)} depends on where the whole tensor's elements lie in memory, which a sharded tensor does not "
        "know; use view, unfold or indexing, or call the model inside cp_kernels.unsharded"
    )


@rule("numpy", query=True)
def numpy(op: Op, x: Wrapper, **kwargs: Any) -> Any:
    array = op(whole(x, "numpy"), **kwargs)
    array.flags.writeable = False  # a write would not reach the shards
    return array


@rule("data_ptr untyped_storage storage __dlpack__", query=True)
def read_memory(op: Op, *_: Any, **__: Any) -> None:
    raise RuntimeError(CUSTOM_FUNCTION)
