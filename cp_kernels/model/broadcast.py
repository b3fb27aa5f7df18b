"""`broadcast`: one batch, noise or timestep for all ranks of a model's group."""

import io
import pickle
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cp_kernels.model.inputs import device_of
from cp_kernels.model.state import parallelized_in
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.agreement import refusal, require_agreement
from cp_kernels.peers.differences import CALL

Values = TypeVar("Values")

_CHUNK_BYTES = 1 << 26


def broadcast(model: nn.Module, values: Values) -> Values:
    """`values` as the first rank of the model's context-parallel group has them. Every rank of the group calls this.

    Args:
        model: A parallelized model, or a wrapper around one.
        values: Any nest of tensors and of other objects that can be pickled. The other ranks' are neither read nor
            changed, so they may have other shapes, or be None.

    Returns:
        On the first rank, `values` itself, and elsewhere a copy. A tensor that is on the first rank's accelerator
        arrives on this rank's current one.

    Raises:
        TypeError: The model is not a module.
        ValueError: The model is not parallelized; or, on every rank, the first rank's values cannot be sent: they
            cannot be pickled, or a tensor is not dense or is part of an autograd graph.
    """
    owner, parallelism = parallelized_in(model, "broadcast")[0]
    if not parallelism.connect():
        return values
    transport.use_gpu(parallelism.grid, device_of((), owner))
    return broadcast_on(parallelism.grid, values)


def broadcast_on(grid: Grid, values: Values) -> Values:
    if grid.world == 1:
        return values
    tensors: list[Tensor] = []
    text, failed = b"", False
    if grid.rank == 0:
        try:
            text = _dump(values, tensors)
        except Exception as error:
            text, failed = str(error).encode(), True
    remedy = "Every rank of the model's group must call cp_kernels.broadcast"
    size, refused = require_agreement(grid, {CALL: "broadcast"}, remedy, (len(text), int(failed)))[0]
    message = torch.tensor(bytearray(text.ljust(size)), dtype=torch.uint8, device="cpu")
    copy_from_first(message, grid)
    if refused:
        raise refusal(grid, f"broadcast cannot send the first rank's values: {message.numpy().tobytes().decode()}")
    if grid.rank:
        values = _load(message.numpy().tobytes(), tensors)
    for tensor in tensors:
        copy_from_first(tensor.detach(), grid)
    return values


@torch.no_grad()
def copy_from_first(tensor: Tensor, grid: Grid) -> None:
    """In place, bit for bit. It is a sum of bytes, to which the other ranks add zeros."""
    if not tensor.numel():
        return
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    for chunk in dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).split(_CHUNK_BYTES):
        transport.all_reduce(chunk.zero_() if grid.rank else chunk.clone(), grid)
    if grid.rank and dense is not tensor:
        tensor.copy_(dense)


def _dump(values: object, tensors: list[Tensor]) -> bytes:
    """Pickle all but the tensors' data. The tensors are added to the list."""
    indices: dict[int, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, x: Any) -> Any:
            if not isinstance(x, Tensor):
                return None
            if hasattr(x, "device_mesh") or x.layout != torch.strided or x.is_meta or x.is_nested or x.is_quantized:
                raise TypeError("a tensor is sharded, sparse, nested, quantized or has no data; pass a plain one")
            if x.grad_fn is not None and torch.is_grad_enabled():
                raise TypeError(
                    "a tensor is part of an autograd graph, which cannot follow it; detach it, or broadcast what it "
                    "is computed from"
                )
            if indices.setdefault(id(x), len(tensors)) == len(tensors):
                tensors.append(x)
            return indices[id(x)], tuple(x.shape), x.dtype, x.device.type, x.requires_grad

    Pickler(buffer := io.BytesIO()).dump(values)
    return buffer.getvalue()


def _load(text: bytes, tensors: list[Tensor]) -> Any:
    """The values, around empty tensors. Those are added to the list."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> Tensor:
            index, shape, dtype, device_type, requires_grad = description
            if index == len(tensors):
                tensors.append(torch.empty(shape, dtype=dtype, device=device_type, requires_grad=requires_grad))
            return tensors[index]

    return Unpickler(io.BytesIO(text)).load()
