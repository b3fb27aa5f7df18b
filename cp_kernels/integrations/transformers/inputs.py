"""From the decoder's whole inputs, which every rank is given, to this rank's."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_kernels.api.mask import Mask, read_mask
from cp_kernels.api.sharding import Sharding
from cp_kernels.integrations.transformers.batch import Batch, find_documents
from cp_kernels.integrations.transformers.layer_mask import LayerMask
from cp_kernels.integrations.transformers.state import CallState
from cp_kernels.runtime.layouts import layout_of
from cp_kernels.runtime.mesh_choice import grid_for
from cp_kernels.runtime.padding import PaddedMask, read_states
from cp_kernels.sharded_tensor.domain import Domain, domain_numbered
from cp_kernels.sharded_tensor.ownership import from_layout
from cp_kernels.sharded_tensor.steps import step
from cp_kernels.sharded_tensor.tensor import shard

PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "per_layer_inputs", "visual_pos_masks")
PER_IMAGE_TOKEN = "deepstack_visual_embeds"  # tensors with a row for each token that `visual_pos_masks` marks


class Tokens(NamedTuple):
    """What the inputs say about the whole sequence."""

    rows: int
    length: int
    device: torch.device
    padding: Tensor | None  # bool (rows or 1, length)
    documents: Tensor | None  # `cu_seqlens` of the positions' rows, end to end
    position_rows: int  # 1 if one row of positions stands for all
    has_masks: bool  # the model around the decoder has built them
    has_boundaries: bool  # flash-attn's, which say outright that there are documents

    @property
    def is_packed(self) -> bool:
        return self.documents is not None and len(self.documents) > self.position_rows + 1


def tokens_in(inputs: dict[str, Any]) -> Tensor:
    return inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]


def read_tokens(inputs: dict[str, Any], may_jump: bool) -> Tokens:
    """With `may_jump`, a position that goes up by more than one starts no document."""
    tokens = tokens_in(inputs)
    rows, length = tokens.shape[:2]
    padding, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    built = [mask for mask in _values(padding) if isinstance(mask, LayerMask)]
    if built and all(getattr(mask, "ndim", 2) == 2 for mask in _values(padding) if not isinstance(mask, LayerMask)):
        padding = built[0].padding
    has_axes = isinstance(positions, Tensor) and positions.ndim == 3
    for name, given in (("attention_mask", padding), ("position_ids", positions[0] if has_axes else positions)):  # type: ignore[index]
        if given is not None and getattr(given, "shape", None) not in ((rows, length), (1, length)):
            raise ValueError(
                f"{name} is {tuple(given.shape) if isinstance(given, Tensor) else type(given).__name__}; under "
                f"parallelism it must be (batch, tokens) = {(rows, length)}. Mark packed documents with position_ids"
            )
    if isinstance(positions, Tensor) and has_axes:  # time, height and width, which the text's positions may precede
        positions = positions[0] if len(positions) == 4 else None
    # As in transformers, positions mark documents only where there is no padding mask.
    documents = find_documents(positions, may_jump) if positions is not None and padding is None else None
    position_rows, boundaries = 1 if positions is None else positions.shape[0], inputs.get("cu_seq_lens_q")
    if padding is None and boundaries is not None:  # as flash-attn reads them
        documents, position_rows = _read_boundaries(boundaries, inputs.get("cu_seq_lens_k"), rows, length), rows
    padding = None if padding is None else padding.to(tokens.device, torch.bool)
    return Tokens(rows, length, tokens.device, padding, documents, position_rows, bool(built), boundaries is not None)


def _read_boundaries(queries: Tensor, keys: Tensor | None, rows: int, length: int) -> Tensor:
    """Return `cu_seqlens` on the CPU, in which each row also starts a document."""
    documents = queries.to("cpu", torch.int64).flatten()
    if torch.compiler.is_compiling():
        return documents
    ends = documents.tolist()
    if ends[:1] != [0] or ends[-1] != rows * length or (keys is not None and keys.flatten().tolist() != ends):
        raise ValueError(
            f"cu_seq_lens_q and cu_seq_lens_k must be equal, and go from 0 to the batch's {rows * length} tokens; "
            f"cu_seq_lens_q goes from {ends[:1]} to {ends[-1:]}"
        )
    return torch.cat([documents, torch.arange(rows) * length]).unique()


def plan_batch(tokens: Tokens, call: CallState, config: Any, cached: bool) -> Batch:
    """Equal work for the ranks. With `cached`, also equal shares of a sliding window's keys."""
    parallelism, architecture, length = call.parallelism, call.adapter.architecture, tokens.length
    grid = parallelism.layer_grid
    documents = None if cached else tokens.documents
    if tokens.position_rows > 1 and not torch.compiler.is_compiling() and not tokens.is_packed:
        documents = None  # a plain batch. Compiled code cannot count them, and joins the rows as documents.
    flattened, boundaries = False, documents
    if documents is not None and tokens.position_rows > 1:
        flattened = not tokens.has_masks and not call.tracked
        boundaries = documents if flattened else None
    if call.tracked and torch.compiler.is_compiling():
        boundaries = None  # a sharded tensor's layout cannot depend on a graph's values
    window, last = _window(config), _cached_window(config) if cached else 0
    if not architecture.is_causal:
        sharding = Sharding.contiguous(length, grid)
    elif grid.world <= last <= length - grid.world:
        sharding = Sharding.cat(*(Sharding.balanced(part, grid, window=window) for part in (length - last, last)))
    else:
        total = tokens.rows * length if flattened else length
        if parallelism.heads is not None and not torch.compiler.is_compiling():
            grid = grid_for(grid, parallelism.heads, total, read_mask(True, window, boundaries, None), tokens.device)
        sharding = Sharding.balanced(total, grid, window=window, cu_seqlens=boundaries)
    batch = Batch(tokens.rows, length, flattened, sharding, tokens.padding, documents, parallelism.options)
    if call.tracked and torch.compiler.is_compiling():
        batch = replace(batch, like=_like(call.zero, length, call.domain.number, architecture.is_causal, window))
    elif call.tracked:
        batch = replace(batch, like=_placed_as(sharding, call.domain, call.zero))
    # A model that builds its masks itself may leave documents to flash-attn.
    means_documents = tokens.has_boundaries or (architecture.is_causal and architecture.takes_positions)
    if (tokens.has_masks or call.tracked) and documents is not None and means_documents:
        return replace(batch, document_masks=_document_masks(documents, tokens.position_rows, length))
    return batch


@step(lambda zero, length, *_: (length, 0))
def _like(zero: Tensor, length: int, number: int, is_causal: bool, window: tuple[int, int] | None) -> Tensor:
    """`Batch.like` in compiled code, for the sharding that `plan_batch` makes there."""
    domain = domain_numbered(number)
    grid = domain.grid
    sharding = Sharding.balanced(length, grid, window=window) if is_causal else Sharding.contiguous(length, grid)
    return _placed_as(sharding, domain, zero)


def _placed_as(sharding: Sharding, domain: Domain, zero: Tensor) -> Tensor:
    ownership = from_layout(domain.grid, layout_of(sharding._encoded, domain.grid.world))
    return shard(zero.new_empty(ownership.local_length, 0), 0, ownership, domain)


@torch.compiler.disable
def _document_masks(documents: Tensor, rows: int, length: int) -> tuple[Mask, ...]:
    if len(documents) == rows + 1:
        return ()
    return tuple(Mask.documents((documents - row * length).clamp(0, length).unique()) for row in range(rows))


def split_inputs(inputs: dict[str, Any], tokens: Tokens, batch: Batch, zero: Tensor) -> dict[str, Any]:
    """The decoder's arguments for this rank. Compiled code must compute `zero` before it attends."""
    local: dict[str, Any] = {name: batch.split(inputs[name]) for name in PER_TOKEN if inputs.get(name) is not None}
    if inputs.get(PER_IMAGE_TOKEN) is not None:
        marked = inputs["visual_pos_masks"]
        rows = batch.split(marked.flatten().cumsum(0).view(marked.shape) - 1)[local["visual_pos_masks"]]
        local[PER_IMAGE_TOKEN] = [features[rows.to(features.device)] for features in inputs[PER_IMAGE_TOKEN]]
    positions = inputs.get("position_ids")
    if positions is None:
        positions = torch.arange(tokens.length, device=tokens.device).unsqueeze(0)
    positions = batch.split(positions) if positions.ndim == 2 else batch.split(positions.movedim(0, 2)).movedim(2, 0)
    masks = _split_masks(inputs["attention_mask"], batch) if tokens.has_masks else _open_mask(batch, tokens.device)
    return {**inputs, **local, "attention_mask": masks, "position_ids": positions + zero}


def _open_mask(batch: Batch, device: torch.device) -> LayerMask:
    """The decoder hands it to `build_mask` for each kind of layer."""
    local, padding = batch.sharding.local_length, batch.padding
    return LayerMask(
        (1 if batch.flattened else batch.rows, 1, local, local),
        device,
        key_mask=None if padding is None else PaddedMask(batch.split(padding), read_states(padding)),
        cu_seqlens=batch.documents,
        sharding=batch.sharding,
        options=batch.options,
        rows=batch.rows if batch.flattened else 1,
        whole_padding=padding,
    )


def _split_masks(masks: Any, batch: Batch) -> Any:
    if isinstance(masks, dict):
        return {kind: _split_masks(mask, batch) for kind, mask in masks.items()}
    return batch.split_mask(masks) if isinstance(masks, LayerMask) else None  # a mixer takes the batch's padding


def _values(masks: Any) -> list[Any]:
    return list(masks.values()) if isinstance(masks, dict) else [masks]


def _window(config: Any) -> tuple[int, int] | None:
    """The window to balance for, if every layer has one."""
    size = getattr(config, "sliding_window", None)
    return (size - 1, 0) if size and "full_attention" not in (getattr(config, "layer_types", None) or ()) else None


def _cached_window(config: Any) -> int:
    """How many of the last tokens a sliding layer's cache keeps."""
    size = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    return size - 1 if isinstance(size, int) else 0
