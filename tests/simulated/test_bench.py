"""The GPU's side of the benchmarks. Their times here mean nothing, and none is asserted."""

import io
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from bench import cold_cache, flash, goals, gpu_report
from bench.__main__ import main
from bench.problem import STEP, Problem, Shape, runner
from bench.results import Report, Row
from bench.settings import Settings
from cp_kernels.diagnostics.reference import reference_attention
from tests.blocks.test_flash_attn_4 import import_for
from tests.simulator import MODELS, TIMELINE, run_on_gpus

PACKAGES = ["flash-attn 3 in 2.8.4", "flash-attn 4.0.0b43"]


def _dense(q, k, v, *, causal, window_size=None):
    return reference_attention(q.float(), k.float(), v.float(), causal=causal, window=window_size)[0].to(q.dtype)


def _varlen(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
    assert q.ndim == 3 and cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    inputs = (x[None].float() for x in (q, k, v))
    return reference_attention(*inputs, causal=causal, cu_seqlens=cu_seqlens_q.tolist())[0][0].to(q.dtype)


def _bench(path, *commands):
    """flash-attn 3 returns out, and 4 also lse."""
    vars(sys.modules["flash_attn_interface"]).update(flash_attn_func=_dense, flash_attn_varlen_func=_varlen)
    vars(sys.modules["flash_attn.cute.interface"]).update(
        flash_attn_func=lambda *args, **kwargs: (_dense(*args, **kwargs), None),
        flash_attn_varlen_func=lambda *args, **kwargs: (_varlen(*args, **kwargs), None),
    )
    os.environ["CP_KERNELS_OPS"] = "cuda"
    tables = {}
    for command in commands:
        with redirect_stdout(io.StringIO()) as printed:
            assert main([*command, "--rounds", "1", "--json", str(path)]) == 0, printed.getvalue()
        tables |= {table.name: table for table in Report.load(path).tables}
    return tables


@pytest.mark.extended
def test_the_reports_commands_for_the_goals_time_flash_attn_beside_ours(tmp_path):
    parts = {part.name: part.arguments[2:] for phase in gpu_report.phases(1) for part in phase}
    small = ["--tokens", "16", "--heads", "1"]
    blocks = [*parts["blocks-goals"], *small, "--mask", "documents", "window", "padding", "prefix", "--skip"]
    commands = [*parts["replay-goals"], *small], [*blocks, "triton", "Flex", "native", "cudnn", "block=flash"]
    (tables,) = run_on_gpus("H100", 1, _bench, tmp_path / "data", *commands, backend=None, packages=PACKAGES)

    values = {name: {(row.case, row.contender): row.values for row in table.rows} for name, table in tables.items()}
    assert set(tables) == {"replay-8", "blocks-forward", "blocks-backward"}
    for goal in goals.GOALS:
        assert goal.column in values[goal.table][goal.case, goal.contender]
    for peer in ("flash-attn 3", "flash-attn 4"):
        for table in ("blocks-forward", "blocks-backward"):
            assert all("error" in values[table][mask, peer] for mask in ("documents", "window", "padding"))
            assert not values[table]["prefix", peer]
        for case in (goal.case for goal in goals.GOALS if goal.table == "replay-8"):
            assert "error" in values["replay-8"][case, f"single, {peer}"]


def _compile_flash_attn_4():
    """Its real public functions take our arguments, forward and backward. With no GPU they only compile."""
    del sys.modules[flash.PACKAGES["flash-attn 4"][0]]
    interface, compiled = import_for(9)
    for mask in ("causal", "window", "documents"):
        problem = Problem(Shape(256, 256, 2, 2, mask), torch.bfloat16, torch.device("cuda", 0))
        attend = flash.attention_of(interface, problem)
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            tensors = map(mode.from_tensor, (problem.query, problem.key, problem.value, problem.dout))
            assert [x.shape for x in runner(attend, STEP, *tensors)()] == [problem.query.shape] * 4
    assert {"FlashAttentionForwardSm90", "FlashAttentionBackwardSm90"} <= set(compiled)


@pytest.mark.slow
def test_the_real_flash_attn_4_as_a_peer():
    run_on_gpus("H100", 1, _compile_flash_attn_4)


def _time_cold_calls():
    device, x = torch.device("cuda", 0), torch.ones(4, device="cuda")
    with TIMELINE.recording() as launches:
        assert cold_cache.time_calls(x.neg_, 2, device) > 0
    assert [launch.kernel for launch in launches] == ["aten::neg_", *["aten::zero_", "aten::neg_"] * 2]
    assert cold_cache._filler(device).nbytes >= MODELS["H100"].L2_cache_size

    rows = [Row("documents", "block=auto", {"TFLOP/s": 519.0}), Row("documents", "SDPA", {"TFLOP/s": 600.0})]
    rows += [
        Row(f"{mask}, forward", "replay", values) for mask, values in (("causal", {"% of best": 95.0}), ("full", {}))
    ]
    settings = Settings(device)
    assert goals.verdicts("blocks-forward", rows, replace(settings, tokens=64)) == []
    return [note for table in ("blocks-forward", "replay-8") for note in goals.verdicts(table, rows, settings)]


def test_the_cold_timer_and_the_goals():
    assert run_on_gpus("H100", 1, _time_cold_calls)[0] == [
        "Goal on Hopper: packed documents, forward, at 520 TFLOP/s: MISSED, with 519.",
        "Goal on Hopper: a ring of 8, full, forward, at 97 % of best: not measured.",
        "Goal on Hopper: a ring of 8, causal, forward, at 95 % of best: met, with 95.0.",
    ]
    assert run_on_gpus("A100", 1, _time_cold_calls)[0] == []
