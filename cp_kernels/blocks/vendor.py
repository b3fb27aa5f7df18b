"""What all vendor kernels need done for them, so that each adapter holds only its vendor's quirks.

A vendor kernel sees head sizes that it has, a last stride of 1 and aligned rows. In backward it gets out, dout and lse
dense, out and dout with equal strides, whatever autograd handed over.
"""

import math
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad

from cp_kernels.blocks import chunked
from cp_kernels.blocks.blockwise import BlockwiseKernel
from cp_kernels.blocks.contract import MOST_BATCH_OR_HEADS, KernelRequest, Merged
from cp_kernels.blocks.inputs import BlockInputs
from cp_kernels.ops import FusedOps
from cp_kernels.plan.block import Block
from cp_kernels.plan.pieces import ALIGNMENT, aligned

NO_SOFTCAP = 'it has no softcap; use block="triton" or "native"'
NO_DROPOUT = 'its dropout would depend on how the sequence is split; use block="auto", "triton" or "native"'


class VendorKernel(BlockwiseKernel):
    band_rows = 1024

    @abstractmethod
    def run_forward(self, inputs: BlockInputs) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def run_backward(self, inputs: BlockInputs, merged: Merged) -> tuple[Tensor, Tensor, Tensor]: ...

    def head_dims(self, inputs: BlockInputs) -> tuple[int, int]:
        """The sizes to pad to. Zeros add nothing to a score, and give output columns that are cut off again."""
        return aligned_dims(inputs.query.shape[3], inputs.value.shape[3])

    def is_too_thin(self, block: Block) -> bool:
        """It goes to plain torch. cuDNN rejects one key; for one query it can give NaN, and flash reshapes."""
        return block.queries == 1 or block.keys == 1

    def needs_plain_torch(self, inputs: BlockInputs) -> bool:
        return inputs.sequences is None and self.is_too_thin(inputs.block)

    def takes_view(self, x: Tensor) -> bool:
        """Whether q, k or v can go in as it is. Strides that descend keep the output in the layout of the others."""
        batch, token, head, element = x.stride()
        on_boundaries = (x.data_ptr() | (batch | token | head) * x.element_size()) % ALIGNMENT == 0
        return element == 1 and on_boundaries and batch >= token >= head > 0

    def forward(self, inputs: BlockInputs, ops: FusedOps) -> tuple[Tensor, Tensor]:
        if self.needs_plain_torch(inputs):
            return chunked.KERNEL.forward(inputs, ops)
        out, lse = self.run_forward(self._prepared(inputs, ops))
        return resized(out, inputs.value.shape[3]), lse

    def backward(self, inputs: BlockInputs, merged: Merged, ops: FusedOps) -> tuple[Tensor, Tensor, Tensor]:
        has_one_key_a_row = inputs.sequences is None and inputs.block.has_one_key_a_row
        if self.needs_plain_torch(inputs) or has_one_key_a_row:  # only plain torch cancels exactly there
            return chunked.KERNEL.backward(inputs, merged, ops)
        prepared = self._prepared(inputs, ops)
        if prepared is inputs:
            return self.run_backward(inputs, Merged(*ops.dense(*merged)))
        out, dout = (resized(x, prepared.value.shape[3]) for x in (merged.out, merged.dout))
        dq, dk, dv = self.run_backward(prepared, Merged(*ops.dense(out, dout, merged.lse)))
        head_dim, value_dim = inputs.query.shape[3], inputs.value.shape[3]
        return resized(dq, head_dim), resized(dk, head_dim), resized(dv, value_dim)

    def _prepared(self, inputs: BlockInputs, ops: FusedOps) -> BlockInputs:
        given = inputs.query.shape[3], inputs.value.shape[3]
        head_dim, value_dim = self.head_dims(inputs)
        if given == (head_dim, value_dim) and all(map(self.takes_view, inputs[:3])):
            return inputs
        tensors = [resized(inputs.query, head_dim), resized(inputs.key, head_dim), resized(inputs.value, value_dim)]
        unfit = [index for index, x in enumerate(tensors) if not self.takes_view(x)]
        for index, x in zip(unfit, ops.dense(*(tensors[index] for index in unfit)), strict=True):
            tensors[index] = x
        return BlockInputs(tensors[0], tensors[1], tensors[2], *inputs[3:])


def aligned_dims(head_dim: int, value_dim: int) -> tuple[int, int]:
    return aligned(head_dim, 8), aligned(value_dim, 8)


def resized(x: Tensor, dim: int) -> Tensor:
    """With heads of that size: padded with zeros, or cut."""
    if dim == x.shape[3]:
        return x
    return pad(x, (0, dim - x.shape[3])) if dim > x.shape[3] else x[..., :dim]


def why_not_gpu(request: KernelRequest, *dtypes: torch.dtype) -> str | None:
    if request.device.type != "cuda":
        return f'it needs a CUDA device, and the tensors are on {request.device}; use block="native"'
    if request.dtype not in dtypes:
        return f'it does not take {request.dtype}; use bfloat16 or float16, or block="native"'
    if request.huge_grid:
        return f'it takes a batch and heads of at most {MOST_BATCH_OR_HEADS:,} each; use block="triton" or "native"'
    return None


def why_torch_declines(
    backend: SDPBackend,
    can_use: Callable[[SDPAParams], bool],
    request: KernelRequest,
    head_dims: tuple[int, int],
    biased: bool,
) -> str | None:
    """Ask torch's own predicate about a small block like the call's, whichever backends the user has switched off."""
    head_dim, value_dim = head_dims
    if request.assumed_capability:
        if max(head_dims) <= _widest_head(backend, request.assumed_capability, head_dims):
            return None
        return f"torch does not give it heads of {head_dim} (values of {value_dim}) on this GPU"

    def sample(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=request.dtype, device=request.device)

    with torch.inference_mode(False), torch.enable_grad(), torch.cuda.device(request.device), sdpa_kernel(backend):
        query, key, value = (
            sample(1, 128, 2, dim).transpose(1, 2).requires_grad_(request.training)
            for dim in (head_dim, head_dim, value_dim)
        )
        if can_use(SDPAParams(query, key, value, sample(1, 2, 128, 128) if biased else None, 0.0, False, False)):
            return None
    mode = " with deterministic algorithms on" if request.deterministic else ""
    return (
        f"torch's {can_use.__name__} declines {request.dtype} heads of {head_dim} (values of {value_dim}) on "
        f'{torch.cuda.get_device_name(request.device)}{mode}; use block="auto"'
    )


def _widest_head(backend: SDPBackend, capability: tuple[int, int], head_dims: tuple[int, int]) -> float:
    """What torch 2.13's predicates allow (`sdp_utils.cpp`), for when there is no GPU to ask them on."""
    if backend == SDPBackend.CUDNN_ATTENTION:
        return 256 if capability == (9, 0) else 192 if capability[0] == 10 and head_dims == (192, 128) else 128
    return 256 if backend == SDPBackend.FLASH_ATTENTION else math.inf


def needs_bias(request: KernelRequest) -> bool:
    return request.key_mask is not None or request.bias or request.window
