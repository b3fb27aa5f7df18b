"""Which tokens of a call's batch are this rank's, and the moves between those and the whole."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from cp_kernels.api.mask import Mask
from cp_kernels.api.sharding import Sharding
from cp_kernels.integrations.transformers.layer_mask import LayerMask
from cp_kernels.ops.graphs import refuse_capture
from cp_kernels.plan.runs import Layout
from cp_kernels.runtime.layouts import layout_of
from cp_kernels.runtime.library import define_op
from cp_kernels.runtime.padding import PaddedMask
from cp_kernels.sharded_tensor import steps

KEYWORD = "cp_batch"  # under which a batch goes down to the layers that need more of it than their mask


@dataclass(frozen=True, eq=False)
class Batch:
    rows: int
    length: int
    flattened: bool  # the rows lie end to end in one, since each may be packed differently
    sharding: Sharding
    padding: Tensor | None  # whole: bool (rows or 1, length)
    documents: Tensor | None  # `cu_seqlens` of one row for all, or of the rows end to end
    options: dict[str, Any]  # as given to `parallelize`
    document_masks: tuple[Mask, ...] = ()  # one for all rows or for each, to lay over the masks that a model builds
    like: Any = None  # for a decoder on sharded tensors: an empty one, (length, 0), that is placed as `sharding` says

    @property
    def layout(self) -> Layout:
        """This cannot be compiled."""
        return layout_of(self.sharding._encoded, self.sharding.grid.world)

    def split(self, x: Tensor) -> Tensor:
        """This rank's part of (rows or 1, length, ...)."""
        if self.flattened:
            x = x.expand(self.rows, *x.shape[1:]).flatten(0, 1).unsqueeze(0)
        return self.sharding.split(x)

    def to_rows(self, x: Tensor, dim: int) -> Tensor:
        """This rank's plain rows of a whole or sharded tensor. This and the next two need `like`."""
        return steps.to_rows(x, dim, self.like, self.sharding.local_length)

    def from_rows(self, x: Tensor, dim: int) -> Tensor:
        return steps.from_rows(x, dim, self.like)

    def holds(self, x: Tensor, dim: int) -> bool:
        """Whether `x` is known to be sharded along `dim` as the batch is."""
        shards: Any = x
        return steps.is_known_shard(x) and shards.axis == dim and shards.ownership is self.like.ownership

    def split_mask(self, mask: LayerMask) -> LayerMask:
        """Of one that a model built for the whole sequence. The batch is not flattened."""
        key_mask, local = mask.key_mask, self.sharding.local_length
        if mask.padding is not None:
            own = self.split(mask.padding)
            key_mask = key_mask._replace(mask=own) if isinstance(key_mask, PaddedMask) else own
        patterns, documents = mask.patterns, self.document_masks
        if patterns and documents:
            rows = max(len(patterns), len(documents))
            patterns = tuple([patterns[row % len(patterns)] & documents[row % len(documents)] for row in range(rows)])
        changes: dict[str, Any] = {"key_mask": key_mask, "patterns": patterns or documents, "options": self.options}
        changes["whole_padding"] = mask.padding
        return replace(mask, shape=(self.rows, 1, local, local), sharding=self.sharding, **changes)

    def gather(self, x: Tensor) -> Tensor:
        """(rows, length, ...) from this rank's part."""
        if isinstance(x, DTensor):  # tensor parallelism may have split this rank's tokens further
            return DTensor.from_local(self.gather(x.full_tensor()), x.device_mesh, [Replicate()] * x.device_mesh.ndim)
        return self.sharding.gather(x).reshape(self.rows, self.length, *x.shape[2:])

    def gather_flat(self, x: Tensor) -> Tensor:
        """The same for (rows x tokens, features), as routers give their logits."""
        return self.gather(x.unflatten(0, (-1, self.sharding.local_length))).flatten(0, 1)


# This reads its input on the host. As an op, it does that in compiled code too.
def _documents(positions: Tensor, may_jump: bool) -> Tensor:
    """`cu_seqlens` of the rows end to end. A document starts where the position does not go up, or not by one."""
    refuse_capture("position_ids, in which the host looks for documents", "leave them out, or pass an attention_mask")
    rises = positions.diff(prepend=positions[:, :1]).cpu()
    starts = rises < 1 if may_jump else rises != 1
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten()


def _fake_documents(positions: Tensor, may_jump: bool) -> Tensor:
    return torch.empty(torch.library.get_ctx().new_dynamic_size(min=2), dtype=torch.int64, device="cpu")


find_documents = define_op("find_documents(Tensor positions, bool may_jump) -> Tensor", _documents, _fake_documents)
