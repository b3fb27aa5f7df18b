"""Questions about a tensor itself, its gradient or its memory."""

import weakref
from typing import Any

from torch import Tensor

from cp_kernels.sharded_tensor import compat
from cp_kernels.sharded_tensor.dispatch import Op, name_of, rule
from cp_kernels.sharded_tensor.tensor import CUSTOM_FUNCTION, ShardedTensor, Wrapper, gather, whole


@rule(
    """size dim ndimension numel nelement __len__ stride storage_offset is_contiguous element_size itemsize nbytes
    is_floating_point is_complex is_signed is_cuda is_cpu is_xpu is_mps is_meta is_nested is_sparse is_quantized layout
    get_device result_type is_same_size _base __hash__ __dir__ is_mkldnn is_neg is_conj _is_view""",
    query=True,
)
def of_the_whole(op: Op, *args: Any, **kwargs: Any) -> Any:
    """The strides are a contiguous tensor's, as a gathered one's would be."""
    with compat.without_subclasses():
        return op(*args, **kwargs)


@rule("requires_grad grad_fn is_leaf is_inference", query=True)
def of_the_rows(op: Op, x: Wrapper) -> Any:
    return op(x.rows)


@rule("new_zeros new_ones new_empty new_full", query=True)
def new_tensor(op: Op, x: Wrapper, *args: Any, **kwargs: Any) -> Tensor:
    return op(x.rows, *args, **kwargs)


@rule("register_hook", query=True)
def register_hook(op: Op, x: Wrapper, hook: Any) -> Any:
    """The hook gets the whole gradient. torch's own, such as FSDP's, only want to know when the backward gets there."""
    if getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch."):
        return op(x.rows, hook)
    if not isinstance(x, ShardedTensor):
        raise RuntimeError(
            "a hook on a gathered form of a sharded tensor would miss part of its gradient; register it on the "
            "module's own output, inside your forward hook"
        )
    axis, ownership, factor = x.axis, x.ownership, x.domain.gradient_factor

    def on_whole(gradient: Tensor) -> Tensor | None:
        replaced = hook(gather(gradient, axis, ownership) / factor)
        return None if replaced is None else ownership.cut(replaced, axis) * factor

    return op(x.rows, on_whole)


@rule("retain_grad", query=True)
def retain_grad(op: Op, x: Wrapper) -> None:
    if not isinstance(x, ShardedTensor) or x.rows.grad_fn is None:
        read_gradient(op)
    assert isinstance(x, ShardedTensor) and x.rows.grad_fn is not None
    reference, index, axis, ownership, factor = (
        weakref.ref(x),
        x.rows.output_nr,
        x.axis,
        x.ownership,
        x.domain.gradient_factor,
    )

    def keep(gradients: Any) -> None:
        """A node's hook, since those run after the tensor's own."""
        if gradients[index] is not None:
            gradient, kept = gather(gradients[index], axis, ownership) / factor, reference()
            if kept is not None:
                kept.retained_grad = gradient if kept.retained_grad is None else kept.retained_grad + gradient

    x.rows.grad_fn.register_prehook(keep)


@rule("grad", query=True)
def grad(op: Op, x: Wrapper) -> Tensor | None:
    return x.retained_grad


@rule("register_post_accumulate_grad_hook", query=True)
def read_gradient(op: Op, *_: Any) -> None:
    raise RuntimeError(
        f"{name_of(op)} on a sharded tensor would see only this rank's share of the gradient; use register_hook"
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
    array.flags.writeable = not x.domain.is_open  # a write would not reach the shards
    return array


@rule("data_ptr untyped_storage storage __dlpack__", query=True)
def read_memory(op: Op, x: Wrapper, *_: Any, **__: Any) -> Any:
    if name_of(op) == "untyped_storage" and compat.is_tracing():  # the compiler asks, and reads only its size
        return of_the_whole(op, x)
    raise RuntimeError(CUSTOM_FUNCTION)
