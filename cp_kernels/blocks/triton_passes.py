"""The Triton attention kernels' launchers: one launch for a step forward, and two for a step backward."""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cp_kernels.blocks.contract import HIDDEN_BELOW, Keys, Merged, Scoring
from cp_kernels.blocks.triton_configs import Config, Tiling, choose_config
from cp_kernels.ops import FusedOps
from cp_kernels.ops.table import DeviceTable
from cp_kernels.plan.pieces import ALIGNMENT
from cp_kernels.plan.schedule import Schedule
from cp_kernels.plan.tiles import Tiles, key_tiles, query_tiles
from cp_kernels.triton_kernels.attention.forward import attention_forward
from cp_kernels.triton_kernels.attention.key_gradients import attention_key_gradients
from cp_kernels.triton_kernels.attention.memory import padded
from cp_kernels.triton_kernels.attention.query_gradient import attention_query_gradient
from cp_kernels.triton_kernels.opaque import opaque
from cp_kernels.triton_kernels.runtime import INTERPRETED, launching_on

L2_BUDGET = 24 << 20  # bytes of streamed tensors in use at a time
MAX_TILE = 256  # rows or columns
MAX_TOKEN_STRIDE = 2**31 // MAX_TILE  # elements; offsets inside a tile then fit 32 bits

Table = tuple[Tiles, DeviceTable]
_TABLES: WeakKeyDictionary[Schedule, dict[object, Table]] = WeakKeyDictionary()


class _Pass:
    """What the two directions share: the inputs' layout, the tables and the kernels' leading arguments."""

    def __init__(
        self, schedule: Schedule, query: Tensor, value_dim: int, scoring: Scoring, ops: FusedOps, config: Config | None
    ) -> None:
        self.schedule, self.scoring, self.ops, self.config = schedule, scoring, ops, config
        self.dim, self.value_dim = query.shape[3], value_dim
        self.vector = math.gcd(self.dim, value_dim, ALIGNMENT // query.itemsize)  # elements in the widest load
        (self.query,) = self._loadable(query)
        self.started = False

    def _begin(self, keys: Keys) -> tuple[Keys, Config]:
        """The step's keys as the kernels take them, and the pass's configuration, which its first step settles."""
        self.started = True
        key, value = self._loadable(keys.key, keys.value)
        bias = keys.bias
        if bias is not None and bias.stride(3) != 1:
            bias = bias.contiguous()
        if self.config is None:
            with launching_on(key.device):
                target = None if INTERPRETED.value else triton.runtime.driver.active.get_current_target()
            architecture = target and (f"sm_{target.arch}" if target.backend == "cuda" else target.arch)
            self.config = choose_config(architecture, max(self.dim, self.value_dim), key.itemsize == 2, bias is not None)
        return Keys(key, value, keys.mask, bias), self.config

    def _loadable(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The tensors, copying any that cannot be read in whole vectors: one pass, where attention makes many."""
        awkward = [tensor for tensor in tensors if not _reads_in_vectors(tensor, self.vector)]
        if not awkward:
            return tensors
        copies = dict(zip(map(id, awkward), self.ops.dense(*awkward), strict=True))
        return tuple(copies.get(id(tensor), tensor) for tensor in tensors)

    def _table(self, cut: Callable[[Schedule, int], Tiles], tiling: Tiling) -> Table:
        tables = _TABLES.setdefault(self.schedule, {})
        if (table := tables.get((cut, tiling.rows))) is None:
            tiles = cut(self.schedule, tiling.rows)
            table = tables[cut, tiling.rows] = tiles, DeviceTable(torch.frombuffer(tiles.records, dtype=torch.int32))
        return table

    def _rows(self, tensor: Tensor, streamed_by: Tiling | None = None) -> tuple[object, ...]:
        """A tensor as `load_rows` takes it: a pointer or a descriptor, and three strides in vectors."""
        batches, tokens, heads, dim = tensor.shape
        batch, token, head, _ = tensor.stride()
        vector = self.vector
        # The stride of a dimension of size 1 is arbitrary, but a descriptor checks it.
        batch, token, head = batch if batches > 1 else dim, token if tokens > 1 else dim, head if heads > 1 else dim
        if streamed_by and streamed_by.descriptors and vector * tensor.itemsize == ALIGNMENT:
            tile = [1, 1, streamed_by.columns, padded(dim)]
            return TensorDescriptor(tensor, [batches, heads, tokens, dim], [batch, head, token, 1], tile), None
        return tensor, opaque((batch // vector, token // vector, head // vector))

    def _launch(
        self, kernel: Any, tiling: Tiling, table: Table, index: int, keys: Keys, *rest: object, by_key: bool = False
    ) -> None:
        query, (key, value, mask, bias), (scale, softcap) = self.query, keys, self.scoring
        batches, queries, heads, _ = query.shape
        _, key_count, kv_heads, _ = key.shape
        group = heads // kv_heads
        start, tiles = table[0].launches[index]
        lanes = batches * (kv_heads if by_key else heads)
        # The heads that run together: those whose streamed tensors fit the cache. A group shares its K and V.
        resident = max(1, L2_BUDGET // ((self.dim + self.value_dim) * query.itemsize * (queries if by_key else key_count)))
        section = min(lanes, resident if by_key else resident * group)
        additive = bias is not None or (mask is not None and mask.dtype != torch.bool)
        fused = query.itemsize == 2 and scale > 0 and softcap is None and not additive
        over_queries, over_keys = (tiling, None) if by_key else (None, tiling)
        with launching_on(query.device):
            kernel[(tiles * lanes,)](
                *self._rows(query, over_queries), *self._rows(key, over_keys), *self._rows(value, over_keys),
                mask, _broadcast_strides(mask), bias, _broadcast_strides(bias),
                table[1].on(query.device), start, tiles, section,
                heads, group, queries, float(scale), None if softcap is None else float(softcap),
                *rest,
                tiling.rows, tiling.columns, self.dim, self.value_dim, self.vector, fused, HIDDEN_BELOW,
                num_warps=tiling.warps, num_stages=tiling.stages,
                **({"maxnreg": tiling.registers} if tiling.registers else {}),
            )  # fmt: skip


class TritonForward(_Pass):
    def __init__(
        self,
        schedule: Schedule,
        query: Tensor,
        value_dim: int,
        sinks: Tensor | None,
        scoring: Scoring,
        ops: FusedOps,
        config: Config | None = None,
    ) -> None:
        super().__init__(schedule, query, value_dim, scoring, ops, config)
        batches, queries, heads, _ = query.shape
        self.sinks = None if sinks is None else sinks.contiguous()
        self.out = query.new_empty(batches, queries, heads, value_dim)
        self.lse = query.new_empty(batches, heads, queries, dtype=torch.float32)
        self.accumulator = self.denominators = self.lse  # stand-ins, until a tile's state has to outlive a step

    def step(self, index: int, keys: Keys) -> None:
        keys, config = self._begin(keys)
        table = self._table(query_tiles, config.forward)
        if table[0].carries and self.accumulator is self.lse:
            self.accumulator, self.denominators = _accumulator_for(self.out), torch.empty_like(self.lse)
        state = self.sinks, self.accumulator, self.denominators, self.out, self.lse
        self._launch(attention_forward, config.forward, table, index, keys, *state)

    def finish(self) -> tuple[Tensor, Tensor]:
        if not self.started:
            self.out.zero_()
            self.lse[:] = -math.inf if self.sinks is None else self.sinks[:, None]
        return self.out, self.lse


class TritonBackward(_Pass):
    def __init__(
        self,
        schedule: Schedule,
        query: Tensor,
        merged: Merged,
        scoring: Scoring,
        ops: FusedOps,
        config: Config | None = None,
    ) -> None:
        super().__init__(schedule, query, merged.out.shape[3], scoring, ops, config)
        (self.out,), (self.dout,) = ops.dense(merged.out), self._loadable(merged.dout)
        self.lse = merged.lse.contiguous()
        # Padded and finite throughout, so that dK and dV read them with no mask.
        self.pitch = (query.shape[1] // MAX_TILE + 2) * MAX_TILE
        self.statistics = self.lse.new_zeros(2 * query.shape[0] * query.shape[2], self.pitch)
        self.dquery = query.new_empty(query.shape)
        self.accumulator = self.statistics  # a stand-in, until a tile's sum has to outlive a step

    def step(self, index: int, keys: Keys) -> tuple[Tensor, Tensor]:
        keys, config = self._begin(keys)
        self.add_query_gradient(index, keys, config.query_gradient)
        return self.key_gradients(index, keys, config.key_gradients)

    def add_query_gradient(self, index: int, keys: Keys, tiling: Tiling) -> None:
        table = self._table(query_tiles, tiling)
        if table[0].carries and self.accumulator is self.statistics:
            self.accumulator = _accumulator_for(self.dquery)
        rest = *self._rows(self.dout), self.statistics, self.pitch, self.out, self.lse, self.accumulator, self.dquery
        self._launch(attention_query_gradient, tiling, table, index, keys, *rest)

    def key_gradients(self, index: int, keys: Keys, tiling: Tiling) -> tuple[Tensor, Tensor]:
        dkey, dvalue = keys.key.new_empty(keys.key.shape), keys.value.new_empty(keys.value.shape)
        statistics: object = self.statistics
        if tiling.descriptors:
            statistics = TensorDescriptor.from_tensor(statistics, [1, tiling.columns])
        rest = *self._rows(self.dout, tiling), statistics, self.pitch, dkey.shape[2], dkey.shape[1], dkey, dvalue
        self._launch(attention_key_gradients, tiling, self._table(key_tiles, tiling), index, keys, *rest, by_key=True)
        return dkey, dvalue

    def finish(self) -> Tensor:
        return self.dquery if self.started else self.dquery.zero_()


def _accumulator_for(result: Tensor) -> Tensor:
    return result if result.dtype == torch.float32 else torch.empty_like(result, dtype=torch.float32)


def _reads_in_vectors(tensor: Tensor, vector: int) -> bool:
    *strides, last = tensor.stride()
    if last != 1 or tensor.data_ptr() % ALIGNMENT or strides[1] >= MAX_TOKEN_STRIDE:
        return False
    return all(size == 1 or (stride and stride % vector == 0) for size, stride in zip(tensor.shape, strides, strict=False))


def _broadcast_strides(tensor: Tensor | None) -> tuple[int, ...] | None:
    """The first three strides of a mask or a bias, with 0 for a dimension of size 1."""
    if tensor is None:
        return None
    return opaque(stride * (size > 1) for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False))
