"""From the whole batch that every rank is given to this rank's tokens, and back."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from cp_kernels.api.sharding import Sharding
from cp_kernels.integrations.call_check import check_backward
from cp_kernels.integrations.generators import fork_generators
from cp_kernels.integrations.gradients import model_input
from cp_kernels.integrations.state import Parallelism
from cp_kernels.integrations.transformers.interface import LayerMask
from cp_kernels.runtime.library import define_op
from cp_kernels.runtime.padding import PaddedMask, read_states

PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids")


@dataclass(frozen=True, eq=False)
class Batch:
    rows: int
    length: int
    flattened: bool  # the rows lie end to end in one, since each may be packed differently
    sharding: Sharding
    identity: Tensor  # of the call

    def split(self, x: Tensor) -> Tensor:
        """This rank's part of (rows or 1, length, ...)."""
        if self.flattened:
            x = x.expand(self.rows, *x.shape[1:]).flatten(0, 1).unsqueeze(0)
        return self.sharding.split(x)

    def gather(self, x: Tensor) -> Tensor:
        """(rows, length, ...) from this rank's part."""
        if isinstance(x, DTensor):  # tensor parallelism may have split this rank's tokens further
            return DTensor.from_local(self.gather(x.full_tensor()), x.device_mesh, [Replicate()] * x.device_mesh.ndim)
        return self.sharding.gather(x).reshape(self.rows, self.length, *x.shape[2:])

    def output(self, x: Tensor) -> Tensor:
        """A whole result. Its backward compares the ranks before any layer's sends something."""
        return check_backward(x, self.identity, self.sharding.grid)

    def gather_flat(self, x: Tensor) -> Tensor:
        """The same for (rows x tokens, features), as routers give their logits."""
        return self.gather(x.unflatten(0, (-1, self.sharding.local_length))).flatten(0, 1)


def shard_inputs(
    inputs: dict[str, Any], zero: Tensor, identity: Tensor, parallelism: Parallelism, decoder: Any
) -> tuple[Batch | None, dict[str, Any]]:
    """The decoder's arguments for this rank. With fewer tokens than ranks there is no batch: each runs them all.

    `zero` and `identity` are `check_forward`'s. A batch comes with the generators forked.
    """
    grid = parallelism.layer_grid
    tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
    rows, length = tokens.shape[:2]
    inputs = {**inputs, "use_cache": False}
    if inputs.get("inputs_embeds") is not None:
        inputs["inputs_embeds"] = model_input(inputs["inputs_embeds"], parallelism)
    padding, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    for name, given in (("attention_mask", padding), ("position_ids", positions)):
        if given is not None and getattr(given, "shape", None) not in ((rows, length), (1, length)):
            raise ValueError(
                f"{name} is {tuple(given.shape) if isinstance(given, Tensor) else type(given).__name__}; under "
                f"parallelism it must be (batch, tokens) = {(rows, length)}. Mark packed documents with position_ids"
            )
    if length < grid.world:
        return None, inputs

    # As in transformers, positions mark documents only where there is no padding mask.
    documents = _DOCUMENTS(positions) if positions is not None and padding is None else None
    if positions is None:
        positions = torch.arange(length, device=tokens.device).unsqueeze(0)
    flattened = documents is not None and positions.shape[0] > 1
    total = rows * length if flattened else length
    sharding = Sharding.balanced(total, grid, window=_window(decoder.config), cu_seqlens=documents)
    batch = Batch(rows, length, flattened, sharding, identity)

    for name in PER_TOKEN:
        if inputs.get(name) is not None:
            inputs[name] = batch.split(inputs[name])
    local = batch.sharding.local_length
    inputs["attention_mask"] = LayerMask(
        (1 if flattened else rows, 1, local, local),
        key_mask=None if padding is None else _key_mask(padding.to(tokens.device, torch.bool), batch),
        cu_seqlens=documents,
        sharding=batch.sharding,
        options=parallelism.options,
    )
    zero = zero + fork_generators(parallelism, tokens.device, decoder.training)
    inputs["position_ids"] = batch.split(positions) + zero  # so that compiled code checks and forks before it attends
    return batch, inputs


def _key_mask(padding: Tensor, batch: Batch) -> PaddedMask:
    return PaddedMask(batch.split(padding), read_states(padding))


def _window(config: Any) -> tuple[int, int] | None:
    """The window to balance for, if every layer has one."""
    size = getattr(config, "sliding_window", None)
    return (size - 1, 0) if size and "full_attention" not in (getattr(config, "layer_types", None) or ()) else None


# This reads its input on the host. As an op, it does that in compiled code too.
def _documents(positions: Tensor) -> Tensor:
    """`cu_seqlens` of the rows end to end. A document starts wherever the position does not go up by one."""
    starts = positions.diff(prepend=positions[:, :1]).cpu() != 1
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten()


def _fake_documents(positions: Tensor) -> Tensor:
    return torch.empty(torch.library.get_ctx().new_dynamic_size(min=2), dtype=torch.int64, device="cpu")


_DOCUMENTS = define_op("find_documents(Tensor positions) -> Tensor", _documents, _fake_documents)
