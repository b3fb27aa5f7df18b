"""The Triton attention kernels' launchers: one launch for a step forward, and two for a step backward.

With chosen blocks, a small launch comes before each.
"""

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
from cp_kernels.blocks.triton.chosen import Segments, list_chosen
from cp_kernels.blocks.triton.configs import (
    DEFAULT,
    AttentionConfigs,
    KernelConfig,
    Variant,
    choose_configs,
    interpreter_configs,
    size_class,
    within_blocks,
)
from cp_kernels.blocks.triton.dropout import DropoutInputs
from cp_kernels.ops import FusedOps
from cp_kernels.ops.constants import DeviceConstant
from cp_kernels.plan.grid import Split, choose_split
from cp_kernels.plan.pieces import ALIGNMENT
from cp_kernels.plan.schedule import Schedule
from cp_kernels.plan.tiles import TileTable, Tiling, key_tiles, query_tiles
from cp_kernels.triton_kernels.attention.forward import attention_forward
from cp_kernels.triton_kernels.attention.key_gradients import attention_key_gradients
from cp_kernels.triton_kernels.attention.query_gradient import attention_query_gradient
from cp_kernels.triton_kernels.runtime import INTERPRETED, launching_on

L2_BUDGET = 24 << 20  # bytes that the running programs loop over: half of an H100's cache
RESIDENT_WARPS = 8  # on a multiprocessor, with the 255 registers a thread that dK/dV take
INTERPRETER_MULTIPROCESSORS = 132


class DeviceTileTable(NamedTuple):
    host: TileTable
    records: DeviceConstant
    splits: dict[tuple[int, ...], Split]  # by the step and the other arguments of `choose_split`


class StepInputs(NamedTuple):
    step_index: int
    key: Tensor
    value: Tensor
    key_mask: Tensor | None  # from `operands.key_mask_matrix`
    bias: operands.Operand
    dropout: DropoutInputs
    group_size: int  # query heads for each K/V head
    fuse_scale: bool  # see `triton_kernels/attention/scores.py`
    configs: AttentionConfigs


_TABLES: WeakKeyDictionary[Schedule, dict[object, DeviceTileTable]] = WeakKeyDictionary()
_SEGMENTS: WeakKeyDictionary[Schedule, dict[object, Segments]] = WeakKeyDictionary()


class _Pass:
    """What the two directions share: the sizes, the inputs' layout, the configurations and the tables."""

    def __init__(
        self,
        schedule: Schedule,
        query: Tensor,
        value_dim: int,
        scoring: Scoring,
        ops: FusedOps,
        configs: AttentionConfigs | None,
        variant: Variant,
    ) -> None:
        self.schedule, self.ops, self.device, self.variant = schedule, ops, query.device, variant
        self.configs = configs or (interpreter_configs(variant.look_ahead) if INTERPRETED.value else None)
        self.scale, self.softcap = float(scoring.scale), None if scoring.softcap is None else float(scoring.softcap)
        (self.batches, self.seqlen_q, self.heads, self.dim), self.value_dim = query.shape, value_dim
        self.vector = math.gcd(self.dim, value_dim, ALIGNMENT // query.itemsize)  # elements in the widest load
        self.query = self._readable(query)
        self.dropout, self.dropout_inputs = scoring.dropout, DropoutInputs()
        self.sparsity = scoring.sparsity
        assert self.sparsity is None or variant == DEFAULT, "the variants loop over consecutive tiles"
        self.started = False

    def prepare(self, index: int, keys: Keys) -> StepInputs:
        key, value, mask, bias = keys
        half = key.itemsize == 2
        additive = bias is not None or (mask is not None and mask.dtype != torch.bool)
        if self.configs is None:  # chosen once, since the stored state needs the same tiles in every step
            kind = "fp32" if not half else "half" if bias is None and self.vector == 8 else "bias"
            size = size_class(self.dim, self.value_dim)
            plain = mask is None and self.softcap is None and not self.dropout
            driver = triton.runtime.driver.active
            self.configs = _configs(driver, key.device, kind, size, self.variant.look_ahead, plain)
        if self.sparsity is not None and not self.started:
            _, patterns, q_size, k_size = self.sparsity
            self.configs = within_blocks(self.configs, q_size, k_size, patterns is not None)
        if self.dropout:
            if not self.started:
                self.dropout_inputs = DropoutInputs.of_queries(self.dropout, self.schedule.query_positions, self.query)
            self.dropout_inputs = self.dropout_inputs.with_keys(self.dropout, self.schedule.steps[index].positions, key)
        self.started = True
        return StepInputs(
            step_index=index,
            key=self._readable(key),
            value=self._readable(value),
            key_mask=None if mask is None else operands.key_mask_matrix(mask, self.heads),
            bias=(None, None) if bias is None else operands.for_load_bias(bias),
            dropout=self.dropout_inputs,
            group_size=self.heads // key.shape[2],
            fuse_scale=half and self.scale > 0 and self.softcap is None and not additive,
            configs=self.configs,
        )

    def _shared_arguments(self, step: StepInputs, config: KernelConfig, loops_over_keys: bool) -> dict[str, Any]:
        """The keywords that all three kernels take. Only the slices that a kernel loads in its loop get descriptors."""
        block_m, block_n, descriptors = config.block_m, config.block_n, config.descriptors
        slices = self._slices_by_descriptor(config)
        by_key, by_query = slices and loops_over_keys, slices and not loops_over_keys
        choice, pattern_words = self._choice(step, config, loops_over_keys) if self.sparsity else (None, 0)
        query, query_strides = operands.for_load_rows(self.query, block_m, self.vector, descriptors)
        key, key_strides = operands.for_load_rows(step.key, block_n, self.vector, descriptors)
        value, value_strides = operands.for_load_rows(step.value, block_n, self.vector, descriptors)
        key_mask, key_mask_stride = operands.for_load_slice(step.key_mask, block_n, by_key)
        bias, bias_layout = step.bias
        query_hashes, query_hashes_stride = operands.for_load_slice(step.dropout.query_hashes, block_m, by_query)
        key_hashes, key_hashes_stride = operands.for_load_slice(step.dropout.key_hashes, block_n, by_key)
        return dict(
            query=query, query_strides=query_strides, key=key, key_strides=key_strides,
            value=value, value_strides=value_strides,
            key_mask=key_mask, key_mask_stride=key_mask_stride, bias=bias, bias_layout=bias_layout,
            heads=self.heads, group_size=step.group_size, seqlen_q=self.seqlen_q,
            scale=self.scale, softcap=self.softcap,
            query_hashes=query_hashes, query_hashes_stride=query_hashes_stride,
            key_hashes=key_hashes, key_hashes_stride=key_hashes_stride,
            threshold=step.dropout.threshold, kept_scale=step.dropout.kept_scale,
            choice=choice, PATTERN_WORDS=pattern_words,
            BLOCK_M=block_m, BLOCK_N=block_n, DIM=self.dim, VALUE_DIM=self.value_dim,
            VECTOR=self.vector, FUSE_SCALE=step.fuse_scale, HIDDEN_BELOW=HIDDEN_BELOW,
            **config.compile_options(),
        )  # fmt: skip

    def _slices_by_descriptor(self, config: KernelConfig) -> bool:
        """A descriptor's slice must start on 16 bytes, and a chosen block may start at any token."""
        return config.descriptors and self.sparsity is None

    def _choice(self, step: StepInputs, config: KernelConfig, loops_over_keys: bool) -> tuple[object, int]:
        """List the blocks that each tile sees. Returns the kernels' `choice` and PATTERN_WORDS."""
        assert self.sparsity is not None
        states, patterns, q_size, k_size = self.sparsity
        queries = self._segments(None, config.block_m, q_size)
        keys = self._segments(step.step_index, config.block_n, k_size)
        states = states[:, : self.heads]
        walk = (states, patterns, queries, keys) if loops_over_keys else (states.mT, patterns, keys, queries)
        return list_chosen(*walk, q_size), 0 if patterns is None else patterns.shape[2]

    def _segments(self, step: int | None, tile: int, block_size: int) -> Segments:
        """Of a step's keys, or of the queries."""
        known, name = _SEGMENTS.setdefault(self.schedule, {}), (step, tile, block_size)
        if name not in known:
            positions = self.schedule.query_positions if step is None else self.schedule.steps[step].positions
            known[name] = Segments.of(positions, tile, block_size)
        return known[name]

    def _readable(self, tensor: Tensor) -> Tensor:
        return operands.readable(tensor, self.vector, self.ops)

    def _table(self, build: Callable[[Schedule, Tiling], TileTable], rows: int, columns: int) -> DeviceTileTable:
        exact = self.variant.longest_first
        block_size = self.sparsity and (self.sparsity.q_size if build is query_tiles else self.sparsity.k_size)
        tiling = Tiling(rows, columns if exact else min(columns, 64), exact, block_size)  # forward and dQ can share one
        tables, name = _TABLES.setdefault(self.schedule, {}), (build, tiling)
        if name not in tables:
            host = build(self.schedule, tiling)
            tables[name] = DeviceTileTable(host, DeviceConstant(torch.frombuffer(host.records, dtype=torch.int32)), {})
        return tables[name]

    def _section_heads(self, tokens: int, batch_heads: int, group_size: int = 1) -> int:
        """How many heads to run at a time, if each `group_size` of them loop over the same `tokens` in the L2 cache."""
        head_bytes = tokens * (self.dim + self.value_dim) * self.query.itemsize
        return min(max(1, L2_BUDGET // head_bytes) * group_size, batch_heads)


class TritonForward(_Pass):
    def __init__(
        self,
        schedule: Schedule,
        query: Tensor,
        value_dim: int,
        sinks: Tensor | None,
        scoring: Scoring,
        ops: FusedOps,
        configs: AttentionConfigs | None = None,
        variant: Variant = DEFAULT,
    ) -> None:
        super().__init__(schedule, query, value_dim, scoring, ops, configs, variant)
        self.sinks = None if sinks is None else sinks.contiguous()
        self.out = query.new_empty(self.batches, self.seqlen_q, self.heads, value_dim)
        self.lse = query.new_empty(self.batches, self.heads, self.seqlen_q, dtype=torch.float32)
        self.out_accum = self.row_sums = self.lse  # placeholders, unless a tile stores its state

    def step(self, index: int, keys: Keys) -> None:
        step = self.prepare(index, keys)
        self.launch_forward(step, step.configs.forward)

    def launch_forward(self, step: StepInputs, config: KernelConfig) -> None:
        table = self._table(query_tiles, config.block_m, config.block_n)
        if table.host.stores_state and self.out_accum is self.lse:
            self.out_accum, self.row_sums = _accumulator_for(self.out), self.lse.new_empty(self.lse.shape)
        first_tile, num_tiles, loads_state, _ = table.host.launches[step.step_index]
        batch_heads = self.batches * self.heads
        section_heads = self._section_heads(step.key.shape[1], batch_heads, step.group_size)

        with launching_on(self.device):
            attention_forward[(num_tiles * batch_heads,)](
                **self._shared_arguments(step, config, loops_over_keys=True),
                table=table.records.on(self.device), first_tile=first_tile, num_tiles=num_tiles,
                section_heads=section_heads,
                sinks=self.sinks, out_accum=self.out_accum, row_sums=self.row_sums, out=self.out, lse=self.lse,
                LOADS_STATE=loads_state, LOOK_AHEAD=config.look_ahead,
            )  # fmt: skip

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
        configs: AttentionConfigs | None = None,
        variant: Variant = DEFAULT,
    ) -> None:
        super().__init__(schedule, query, merged.out.shape[3], scoring, ops, configs, variant)
        self.out, self.dout, self.lse = ops.dense(merged.out)[0], self._readable(merged.dout), merged.lse.contiguous()
        # Zeros, since the dK/dV kernel may read past the queries that any step touches, and 0 * NaN is NaN.
        self.stats = self.lse.new_zeros(2 * self.batches * self.heads, operands.padded_length(self.seqlen_q))
        self.dquery = query.new_empty(query.shape)
        self.dquery_accum = self.stats  # a placeholder, unless a tile stores its state

    def step(self, index: int, keys: Keys) -> tuple[Tensor, Tensor]:
        step = self.prepare(index, keys)
        self.launch_query_gradient(step, step.configs.query_gradient)
        return self.launch_key_gradients(step, step.configs.key_gradients)

    def launch_query_gradient(self, step: StepInputs, config: KernelConfig) -> None:
        table = self._table(query_tiles, config.block_m, config.block_n)
        if table.host.stores_state and self.dquery_accum is self.stats:
            self.dquery_accum = _accumulator_for(self.dquery)
        first_tile, num_tiles, loads_state, _ = table.host.launches[step.step_index]
        batch_heads = self.batches * self.heads
        section_heads = self._section_heads(step.key.shape[1], batch_heads, step.group_size)

        dout, dout_strides = operands.for_load_rows(self.dout, config.block_m, self.vector, config.descriptors)
        with launching_on(self.device):
            attention_query_gradient[(num_tiles * batch_heads,)](
                **self._shared_arguments(step, config, loops_over_keys=True),
                table=table.records.on(self.device), first_tile=first_tile, num_tiles=num_tiles,
                section_heads=section_heads,
                dout=dout, dout_strides=dout_strides, stats=self.stats, stats_stride=self.stats.shape[1],
                out=self.out, lse=self.lse, dquery_accum=self.dquery_accum, dquery=self.dquery,
                LOADS_STATE=loads_state,
            )  # fmt: skip

    def launch_key_gradients(self, step: StepInputs, config: KernelConfig) -> tuple[Tensor, Tensor]:
        """Reads the `stats` that `launch_query_gradient` wrote for this step."""
        _, seqlen_k, kv_heads, _ = step.key.shape
        table = self._table(key_tiles, config.block_n, config.block_m)
        first_tile, num_tiles, _, _ = table.host.launches[step.step_index]
        batch_heads = self.batches * kv_heads
        section_heads = self._section_heads(self.seqlen_q, batch_heads)
        split = self._split(table, step, config, section_heads) if self.variant.split_key_gradients else Split()
        parts, dtype = split.parts, step.key.dtype if split.parts == 1 else torch.float32
        dkey = step.key.new_empty(self.batches, seqlen_k, kv_heads * parts, self.dim, dtype=dtype)
        dvalue = step.value.new_empty(self.batches, seqlen_k, kv_heads * parts, self.value_dim, dtype=dtype)

        dout, dout_strides = operands.for_load_rows(self.dout, config.block_m, self.vector, config.descriptors)
        stats, stats_stride = operands.for_load_slice(self.stats, config.block_m, self._slices_by_descriptor(config))
        with launching_on(self.device):
            attention_key_gradients[(num_tiles * batch_heads * parts,)](
                **self._shared_arguments(step, config, loops_over_keys=False),
                table=table.records.on(self.device), first_tile=first_tile, num_tiles=num_tiles,
                section_heads=section_heads * parts,
                dout=dout, dout_strides=dout_strides, stats=stats, stats_stride=stats_stride,
                kv_heads=kv_heads, head_parts=split.head_parts, query_parts=split.query_parts, seqlen_k=seqlen_k,
                dkey=dkey, dvalue=dvalue, SPLIT=parts > 1,
            )  # fmt: skip
        return (dkey, dvalue) if parts == 1 else (self._add_parts(dkey, step.key), self._add_parts(dvalue, step.value))

    def _split(self, table: DeviceTileTable, step: StepInputs, config: KernelConfig, section_heads: int) -> Split:
        if INTERPRETED.value:
            multiprocessors = INTERPRETER_MULTIPROCESSORS
        else:
            multiprocessors = _multiprocessors(triton.runtime.driver.active, self.device)
        slots = multiprocessors * max(1, RESIDENT_WARPS // config.num_warps)
        grid = self.batches * step.key.shape[2], step.group_size, section_heads, slots
        if (name := (step.step_index, *grid)) not in table.splits:
            table.splits[name] = choose_split(table.host.launches[step.step_index].columns, *grid)
        return table.splits[name]

    def _add_parts(self, partial_sums: Tensor, like: Tensor) -> Tensor:
        """In a fixed order, where atomics would give other bits at each run."""
        total = like.new_empty(like.shape)
        self.ops.accumulate(partial_sums.unflatten(2, (like.shape[2], -1)).unbind(3), total)
        return total

    def finish(self) -> Tensor:
        return self.dquery if self.started else self.dquery.zero_()


def _accumulator_for(result: Tensor) -> Tensor:
    return result if result.dtype == torch.float32 else result.new_empty(result.shape, dtype=torch.float32)


@cache
def _configs(
    driver: Any, device: torch.device, kind: str, head_size: int, look_ahead: bool, plain: bool
) -> AttentionConfigs:
    with launching_on(device):
        target = driver.get_current_target()
    architecture = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return choose_configs(architecture, kind, head_size, look_ahead, plain)


@cache
def _multiprocessors(driver: Any, device: torch.device) -> int:
    return int(driver.utils.get_device_properties(device.index)["multiprocessor_count"])
