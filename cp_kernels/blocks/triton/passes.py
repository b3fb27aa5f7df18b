"""The Triton attention kernels' launchers: one launch for a step forward, and two for a step backward."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import triton
from torch import Tensor

from cp_kernels.blocks.contract import HIDDEN_BELOW, Keys, Merged, Scoring
from cp_kernels.blocks.triton import operands
from cp_kernels.blocks.triton.configs import INTERPRETER, Config, LaunchConfig, choose_config
from cp_kernels.ops import FusedOps
from cp_kernels.ops.constants import DeviceConstant
from cp_kernels.plan.pieces import ALIGNMENT
from cp_kernels.plan.schedule import Schedule
from cp_kernels.plan.tiles import TileTable, key_tiles, query_tiles
from cp_kernels.triton_kernels.attention.forward import attention_forward
from cp_kernels.triton_kernels.attention.key_gradients import attention_key_gradients
from cp_kernels.triton_kernels.attention.query_gradient import attention_query_gradient
from cp_kernels.triton_kernels.runtime import INTERPRETED, launching_on

L2_BUDGET = 24 << 20  # bytes of streamed tensors in use at a time: half of an H100's cache


class DeviceTileTable(NamedTuple):
    host: TileTable
    records: DeviceConstant


class StepInputs(NamedTuple):
    index_of_step: int
    key: Tensor
    value: Tensor
    mask: Tensor | None  # as lines
    bias: operands.Operand
    fused: bool  # see `triton_kernels/attention/scores.py`
    config: Config


_TABLES: WeakKeyDictionary[Schedule, dict[object, DeviceTileTable]] = WeakKeyDictionary()


class _Pass:
    """What the two directions share: the inputs' layout, the tables and the kernels' common arguments."""

    def __init__(
        self, schedule: Schedule, query: Tensor, value_dim: int, scoring: Scoring, ops: FusedOps, config: Config | None
    ) -> None:
        self.schedule, self.scoring, self.ops = schedule, scoring, ops
        self.config = config or (INTERPRETER if INTERPRETED.value else None)
        self.dim, self.value_dim = query.shape[3], value_dim
        self.vector = math.gcd(self.dim, value_dim, ALIGNMENT // query.itemsize)  # elements in the widest load
        self.query = self._readable(query)
        self.started = False

    def prepare(self, index: int, keys: Keys) -> StepInputs:
        key, value, mask, bias = keys
        half, (scale, softcap) = key.itemsize == 2, self.scoring
        additive = bias is not None or (mask is not None and mask.dtype != torch.bool)
        if self.config is None:  # settled once, since a tile's state is carried by its first row
            kind = "fp32" if not half else "half" if bias is None and self.vector == 8 else "bias"
            self.config = _config(triton.runtime.driver.active, key.device, kind, max(self.dim, self.value_dim))
        self.started = True
        return StepInputs(
            index,
            self._readable(key),
            self._readable(value),
            None if mask is None else operands.mask_lines(mask, self.query.shape[2]),
            (None, None) if bias is None else operands.bias_tiles(bias),
            half and scale > 0 and softcap is None and not additive,
            self.config,
        )

    def _readable(self, tensor: Tensor) -> Tensor:
        return operands.readable(tensor, self.vector, self.ops)

    def _table(self, cut: Callable[[Schedule, int], TileTable], tiling: LaunchConfig) -> DeviceTileTable:
        tables, name = _TABLES.setdefault(self.schedule, {}), (cut, tiling.rows)
        if name not in tables:
            tiles = cut(self.schedule, tiling.rows)
            tables[name] = DeviceTileTable(tiles, DeviceConstant(torch.frombuffer(tiles.records, dtype=torch.int32)))
        return tables[name]

    def _launch(
        self,
        kernel: Any,
        tiling: LaunchConfig,
        table: DeviceTileTable,
        step: StepInputs,
        *own: object,
        by_key: bool = False,
    ) -> None:
        """`own` are the kernel's own arguments. Its programs own queries and stream keys, or `by_key` the reverse."""
        query, vector, descriptors, (scale, softcap) = self.query, self.vector, tiling.descriptors, self.scoring
        (batches, queries, heads, _), (_, keys, kv_heads, _) = query.shape, step.key.shape
        group, token_bytes = heads // kv_heads, (self.dim + self.value_dim) * query.itemsize
        if by_key:
            query_tile, key_tile, lanes = tiling.columns, tiling.rows, batches * kv_heads
            section = max(1, L2_BUDGET // (token_bytes * queries))
        else:
            query_tile, key_tile, lanes = tiling.rows, tiling.columns, batches * heads
            section = max(1, L2_BUDGET // (token_bytes * keys)) * group
        start, tiles = table.host.launches[step.index_of_step]
        options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
        if tiling.registers:
            options["maxnreg"] = tiling.registers
        with launching_on(query.device):
            kernel[(tiles * lanes,)](
                *operands.rows(query, query_tile, vector, descriptors),
                *operands.rows(step.key, key_tile, vector, descriptors),
                *operands.rows(step.value, key_tile, vector, descriptors),
                *operands.lines(step.mask, key_tile, descriptors and not by_key), *step.bias,
                table.records.on(query.device), start, tiles, min(section, lanes),
                heads, group, queries, float(scale), None if softcap is None else float(softcap),
                *own,
                query_tile, key_tile, self.dim, self.value_dim, vector, step.fused, HIDDEN_BELOW,
                **options,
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
        step = self.prepare(index, keys)
        table = self._table(query_tiles, step.config.forward)
        if table.host.stores_state and self.accumulator is self.lse:
            self.accumulator, self.denominators = _accumulator_for(self.out), self.lse.new_empty(self.lse.shape)
        state = self.sinks, self.accumulator, self.denominators, self.out, self.lse
        self._launch(attention_forward, step.config.forward, table, step, *state)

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
        batches, queries, heads, _ = query.shape
        self.out, self.dout, self.lse = ops.dense(merged.out)[0], self._readable(merged.dout), merged.lse.contiguous()
        # Zeros, since a tile of dK may read past the queries that any step touches, and 0 * NaN is NaN.
        self.statistics = self.lse.new_zeros(2 * batches * heads, operands.pitch_for(queries))
        self.dquery = query.new_empty(query.shape)
        self.accumulator = self.statistics  # a stand-in, until a tile's sum has to outlive a step

    def step(self, index: int, keys: Keys) -> tuple[Tensor, Tensor]:
        step = self.prepare(index, keys)
        self.query_gradient(step, step.config.query_gradient)
        return self.key_gradients(step, step.config.key_gradients)

    def query_gradient(self, step: StepInputs, tiling: LaunchConfig) -> None:
        table = self._table(query_tiles, tiling)
        if table.host.stores_state and self.accumulator is self.statistics:
            self.accumulator = _accumulator_for(self.dquery)
        dout = operands.rows(self.dout, tiling.rows, self.vector, tiling.descriptors)
        own = *dout, self.statistics, self.statistics.shape[1], self.out, self.lse, self.accumulator, self.dquery
        self._launch(attention_query_gradient, tiling, table, step, *own)

    def key_gradients(self, step: StepInputs, tiling: LaunchConfig) -> tuple[Tensor, Tensor]:
        dkey, dvalue = step.key.new_empty(step.key.shape), step.value.new_empty(step.value.shape)
        dout = operands.rows(self.dout, tiling.columns, self.vector, tiling.descriptors)
        statistics = operands.lines(self.statistics, tiling.columns, tiling.descriptors)
        own = *dout, *statistics, dkey.shape[2], dkey.shape[1], dkey, dvalue
        self._launch(attention_key_gradients, tiling, self._table(key_tiles, tiling), step, *own, by_key=True)
        return dkey, dvalue

    def finish(self) -> Tensor:
        return self.dquery if self.started else self.dquery.zero_()


def _accumulator_for(result: Tensor) -> Tensor:
    return result if result.dtype == torch.float32 else result.new_empty(result.shape, dtype=torch.float32)


@cache
def _config(driver: Any, device: torch.device, kind: str, head_size: int) -> Config:
    with launching_on(device):
        target = driver.get_current_target()
    return choose_config(f"sm_{target.arch}" if target.backend == "cuda" else target.arch, kind, head_size)
