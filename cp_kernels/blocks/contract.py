"""The block contract: what the ring loop asks of a kernel. `tests/blocks/test_contract.py` holds every kernel to it.

The loop starts a pass, feeds it each step of the schedule that has blocks, in order, and finishes it. A kernel that
computes one block at a time gets its passes from `blockwise.BlockwiseKernel`.

Tensors are (batch, tokens, heads, dim) unless noted, may have any strides, and are never modified. K and V may have
fewer heads than Q, a divisor. Batch and heads are at least 1; there may be no queries. No pass waits for the device.
Where `registry.trains_in_fp32`, the forward's query and the merged out are fp32 whatever the other tensors are.
"""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from cp_kernels.ops import FusedOps
from cp_kernels.plan.schedule import Schedule

# An additive mask or bias at or below this hides its key, as -inf does. `finfo.min` would overflow in log2 units.
HIDDEN_BELOW = -1e30
MOST_BATCH_OR_HEADS = 65535  # of the vendors' GPU kernels, which give each a y or z dim of CUDA's grid
EMPTY, FULL = 0, 1  # a chosen block's states; any other is that of a partial one
PATTERN_BITS = 32


class KernelRequest(NamedTuple):
    """What a kernel may base a refusal on. All ranks share these facts, so they all refuse or none does."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    causal: bool = False
    window: bool = False
    documents: bool = False  # or another mask of many blocks
    key_mask: Literal["bool", "additive"] | None = None
    key_mask_per_head: bool = False
    bias: bool = False
    softcap: bool = False
    dropout: bool = False
    training: bool = True  # a backward pass may follow
    huge_grid: bool = False  # the batch or the heads exceed MOST_BATCH_OR_HEADS
    deterministic: bool = False  # torch.use_deterministic_algorithms is on
    # Whether torch has cuDNN, flash and efficient attention on. Ranks may differ in this, so it only steers `auto`.
    sdpa_flags: tuple[bool, bool, bool] = (True, True, True)
    few_masked_keys: bool = False  # the host knows that few keys need the key mask; this too only steers `auto`
    sparse: bool = False  # the many blocks are not all documents, so they share rows
    chosen: Literal["whole", "partial"] | None = None  # the blocks of a `Sparsity`, and whether it has patterns
    sinks: bool = False
    heads_per_kv: int = 1
    assumed_capability: tuple[int, int] | None = None  # of a GPU that is not there, for `cp-kernels explain`

    @property
    def capability(self) -> tuple[int, int]:
        return self.assumed_capability or torch.cuda.get_device_capability(self.device)


class Dropout(NamedTuple):
    """`blocks/dropout.py` says which weights are dropped. They still count in lse."""

    rate: float  # above 0, up to 1
    seed: int  # from 0 to 2^63
    first_head: int = 0  # the number, among all of the call's heads, of the first that the kernel is given
    first_row: int = 0  # the same for the batch's rows. Only plain torch is given part of a batch


class Sparsity(NamedTuple):
    """Blocks of global positions that are chosen on the device. A pair must pass this as well as be in the schedule."""

    states: Tensor  # (1 or batch, 1 or at least heads, query blocks, key blocks), uint8 or int32; the last stride is 1
    patterns: Tensor | None  # (states, q_size, words), int32. Bit j of a query's words hides the block's j-th key
    q_size: int
    k_size: int


class Scoring(NamedTuple):
    """score = softcap * tanh(scale * q.k / softcap), or just scale * q.k; the mask and the bias are added to that."""

    scale: float
    softcap: float | None = None
    dropout: Dropout | None = None  # on the softmax's weights
    sparsity: Sparsity | None = None  # only for the kernels that `registry.choose` gives such a call

    @property
    def needs_positions(self) -> bool:
        """Whether it depends on the tokens' global positions, and on which of the call's heads a kernel is given."""
        return self.dropout is not None or self.sparsity is not None

    def from_head(self, head: int) -> "Scoring":
        """For a kernel that is given the heads from this one on."""
        scale, softcap, dropout, sparsity = self
        if dropout is not None:
            dropout = dropout._replace(first_head=dropout.first_head + head)
        if sparsity is not None and sparsity.states.shape[1] > 1:
            sparsity = sparsity._replace(states=sparsity.states[:, head:])
        return Scoring(scale, softcap, dropout, sparsity)


class Keys(NamedTuple):
    """The keys of one step."""

    key: Tensor
    value: Tensor
    mask: Tensor | None = None  # (batch, 1 or heads, keys): bool (True attends), or additive fp32 with -inf to hide
    bias: Tensor | None = None  # (1 or batch, 1 or heads, queries, keys): additive, of any floating dtype


class Merged(NamedTuple):
    """The result of the whole forward pass, over all steps, and its gradient."""

    out: Tensor
    dout: Tensor
    lse: Tensor  # (batch, heads, queries), fp32, natural log; -inf for a query that sees no key


class ForwardPass(Protocol):
    def step(self, index: int, keys: Keys) -> None:
        """Attend to the blocks of `schedule.steps[index]`. The keys' memory may be reused afterwards."""

    def finish(self) -> tuple[Tensor, Tensor]:
        """out in the query's dtype and lse as in `Merged`, both contiguous. A query that saw no key has zeros."""


class BackwardPass(Protocol):
    def step(self, index: int, keys: Keys) -> tuple[Tensor, Tensor]:
        """This rank's share of dK and dV for all of the step's keys: contiguous, in their dtype or, if they are this
        rank's own, perhaps in fp32."""

    def finish(self) -> Tensor:
        """dQ, summed over the steps in fp32, contiguous and in the query's dtype."""


class Kernel(Protocol):
    @property
    def name(self) -> str: ...

    def why_not(self, request: KernelRequest) -> str | None:
        """The reason that this kernel cannot take the call, with the remedy; None if it can."""

    def start_forward(
        self, schedule: Schedule, query: Tensor, value_dim: int, sinks: Tensor | None, scoring: Scoring, ops: FusedOps
    ) -> ForwardPass:
        """`sinks` is (heads,) in fp32: one more logit in each softmax, with a value of zero. It counts in lse."""

    def start_backward(
        self, schedule: Schedule, query: Tensor, merged: Merged, scoring: Scoring, ops: FusedOps
    ) -> BackwardPass: ...
