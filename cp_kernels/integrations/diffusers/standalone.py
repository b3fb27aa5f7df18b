"""`dispatch_attention_fn` with a parallel configuration and no model: each rank passes its run of the sequence."""

from typing import Any

import torch
from torch import Tensor

from cp_kernels.api.attention import attention
from cp_kernels.api.sdpa_mask import translate
from cp_kernels.api.sharding import Sharding
from cp_kernels.integrations.diffusers import compat
from cp_kernels.integrations.diffusers.masks import as_sdpas
from cp_kernels.integrations.diffusers.setup import parallel_models
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.agreement import require_agreement
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.plan.balance import in_rank_order


def attend_without_a_model(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, config: Any, options: dict[str, Any]
) -> Any:
    if any(compat.parallel_config(model) is config for model in parallel_models()):  # its shards are in no known order
        raise RuntimeError(
            '"cp_triton" was reached through diffusers\' own context-parallel hooks. '
            'Choose it for the whole model, with model.set_attention_backend("cp_triton")'
        )
    grid = _grid_of(compat.context_config(config))
    if mask is None:
        return attention(query, key, value, mesh=grid, **options)
    mask = as_sdpas(mask, query.shape[0], mask.shape[-1])
    return attention(query, key, value, mesh=grid, **options, **_read_mask(mask, query, key, grid))


def _grid_of(config: Any) -> Grid:
    if config is None:  # tensor parallelism alone
        return Grid()
    mesh = compat.configured_mesh(config)
    return Grid.of(build_mesh(config.ring_degree, config.ulysses_degree) if mesh is None else mesh)


@torch.compiler.disable
def _read_mask(mask: Tensor, query: Tensor, key: Tensor, grid: Grid) -> dict[str, Tensor]:
    """Its rows and its columns may each be this rank's, or the whole sequence's. All ranks judge all ranks' sizes."""
    mask = mask[(None,) * (4 - mask.ndim)]

    def form(size: int, tokens: int) -> tuple[str, Sharding]:
        facts = {"call": "dispatch_attention_fn with a mask"}
        sizes, lengths = zip(*require_agreement(grid, facts, "Every rank must make it", (size, tokens)), strict=True)
        forms = {"one": set(sizes) == {1}, "whole": set(sizes) == {sum(lengths)}, "local": sizes == lengths}
        if not any(forms.values()):
            raise ValueError(
                f"the attention mask is {tuple(mask.shape)}; its rows and its columns must be this rank's tokens or "
                f"all of them, and the ranks have {list(lengths)}"
            )
        return next(filter(forms.get, forms)), Sharding._from_layout(in_rank_order(list(lengths)), grid)

    (rows, queries), (columns, keys) = form(mask.shape[2], query.shape[1]), form(mask.shape[3], key.shape[1])
    if rows != "one" and columns != "whole":
        raise ValueError(f"the attention mask is {tuple(mask.shape)}; it needs a column for each of {keys.length} keys")
    return translate(mask.expand(-1, -1, -1, keys.length) if columns == "one" else mask, queries, keys, rows == "one")
