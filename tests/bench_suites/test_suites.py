"""Every suite at a tiny size. Times are never asserted; counts are."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from bench import step
from bench.__main__ import main
from bench.prediction import predict, with_rates
from bench.problem import Shape
from bench.results import TIME, UNAVAILABLE, Report
from bench.settings import Rates
from bench.suites import gradients, memory, pipeline, warm
from cp_kernels.plan.hardware import CPU
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[2]
QUICK = ["--device", "cpu", "--rounds", "1", "--skip", "compile", "flex", "triton"]


@pytest.fixture
def bench(tmp_path):
    def run(command, *more):
        assert main([*command.split(), *QUICK, *more, "--json", str(tmp_path / "report.json")]) == 0
        return {table.name: table for table in Report.load(tmp_path / "report.json").tables}

    return run


def values(table):
    return {(row.case, row.contender): row.values for row in table.rows if row.values}


def skip_without_a_slow_link(table):
    if table.rows[0].status == UNAVAILABLE:
        pytest.skip(table.rows[0].reason)


def test_kernels_and_blocks_and_their_plots_from_saved_results(bench, tmp_path):
    tables = bench("kernels blocks --tokens 32 --heads 4")
    for case in ("merge", "merge 3", "accumulate", "accumulate 8", "pack", "unpack"):
        assert {(case, name) for name in ("ops=cpp", "ops=torch", "eager", "copy")} <= set(values(tables["kernels"]))
    assert {("merge 3", "ops=cpp, pairwise"), ("accumulate 8", "ops=cpp, pairwise")} <= set(values(tables["kernels"]))
    assert len(values(tables["blocks-forward"])) == len(values(tables["blocks-backward"])) == 7 * 3
    assert "block=cudnn: unavailable: " in tables["blocks-forward"].markdown()

    pytest.importorskip("matplotlib")
    assert main(["--load", str(tmp_path / "report.json"), "--plot", str(tmp_path / "plots")]) == 0
    assert {path.stem for path in (tmp_path / "plots").glob("*.png")} == set(tables)


def test_sparse(bench):
    tables = bench("sparse --tokens 1024 --heads 2")
    for name in ("sparse-forward", "sparse-backward"):
        rows = values(tables[name])
        for case in ("blocks of 64", "blocks of 128"):
            ours, dense = rows[case, "block=auto"], rows[case, "dense SDPA"]
            assert ours["error"] < 1e-5 and "time / dense" in ours
            assert ours["TFLOP/s"] * ours[TIME] == pytest.approx(dense["TFLOP/s"] * dense[TIME] / 8, rel=0.01)


@pytest.mark.parametrize("world", [3, 8])
def test_replay_is_exact_and_does_the_arithmetic_of_its_single_call(bench, world):
    tables = bench(f"replay --tokens 32 --heads 4 --ranks {world}")
    rows = values(tables[f"replay-{world}"]) | values(tables[f"replay-ulysses-{world}"])
    cases = {case for case, _ in rows}
    assert {case.split(", ")[0] for case in cases} == {"full", "causal", "causal GQA", "documents", "Flux"}
    assert len(cases) == 10
    for case in cases:
        replays = {name: row for (other, name), row in rows.items() if other == case and name.startswith("replay")}
        assert {"replay", "replay, without copies"} <= set(replays)
        assert "Flux" in case or {"replay, schedule=ring", "replay, schedule=staged"} <= set(replays)
        assert all(row["error"] < 1e-5 and row["% of single"] > 0 and row["% of best"] > 0 for row in replays.values())
        if "documents" not in case:  # whose share is of whole heads
            assert replays["replay, block=native"]["GFLOP"] == pytest.approx(
                rows[case, "single, block=native"]["GFLOP"], rel=1 / 32
            )  # the diagonals differ


@pytest.mark.slow
def test_stages(bench):
    tables = bench("stages --tokens 64")
    outputs = {key: list(row.values()) for key, row in values(tables["stages-outputs-8"]).items()}
    assert outputs == {
        ("full", "schedule=ring"): [8, 8],
        ("full", "schedule=staged"): [3, 3],
        ("causal", "schedule=ring"): [6.25, 8],
        ("causal", "schedule=staged"): [3, 3.5],
    }
    assert len(values(tables["stages-documents-8"])) == 3 * 2 * 2


@pytest.mark.slow
def test_pipeline(bench):
    tables = bench("pipeline --tokens 16 --heads 2")
    calls, decodes = values(tables["pipeline-2"]), values(tables["decode-2"])
    for name in (pipeline.UNSPLIT, pipeline.DIFFUSERS, pipeline.OURS, pipeline.GUIDED):
        assert calls["Wan", name]["error"] < 1e-4 and set(pipeline.STAGES) < set(calls["Wan", name])
    assert len(decodes) == 6
    assert decodes["Wan", pipeline.OURS][pipeline.PEAK] < 0.75 * decodes["Wan", pipeline.UNSPLIT][pipeline.PEAK]


def test_a_wrong_kernel_is_a_failed_row_and_a_failed_run(monkeypatch, capsys):
    monkeypatch.setattr("cp_kernels.ops.torch_ops.TorchOps.accumulate", lambda *_: None)
    assert main(["kernels", "--tokens", "8", "--heads", "4", *QUICK]) == 1
    assert "ops=torch: failed for accumulate: Inexact" in capsys.readouterr().out


@pytest.mark.extended
def test_gradients_take_ddps_bytes(bench):
    pytest.importorskip("transformers")
    rows = values(bench("gradients --tokens 8 --heads 1")["gradients-2"])
    ours, ddp, floor = (rows["step", name] for name in (gradients.OURS, gradients.DDP, gradients.FLOOR))
    assert floor[step.SENT] < ours[step.SENT] == ddp[step.SENT] and ours[gradients.EXTRA] <= 2


@pytest.mark.slow
def test_models(bench):
    pytest.importorskip("diffusers")
    rows = values(bench("models")["models-2"])
    assert len(rows) == 7 and all("calls / unsharded" in row for row in rows.values())


@pytest.mark.slow
def test_compiled(bench):
    pytest.importorskip("diffusers")
    assert len(values(bench("compiled")["compiled-2"])) == 10


@pytest.mark.extended
def test_one_more_block_costs_few_calls(bench):
    pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    tables = bench("warm")
    assert len(values(tables["host-warm-2"])) == 4
    ratios = [row[warm.RATIO] for row in values(tables["host-block-2"]).values() if warm.RATIO in row]
    assert len(ratios) == 4 and max(ratios) <= 2.5


@pytest.mark.extended
def test_link(bench):
    (table,) = bench("link --tokens 32 --heads 2").values()
    skip_without_a_slow_link(table)
    (busy,) = (row["ms"] for (case, _), row in values(table).items() if case == "calculated")
    assert len(values(table)) == 8 and busy == pytest.approx(2 * 3 * 2 * 32 * 2 * 128 * 4 * 8 / 1.5e6)


@pytest.mark.extended
def test_memory_counts_a_checkpoints_input_for_each_layer():
    pytest.importorskip("transformers")
    whole, tiled, deeper = run_ranks(1, _peaks)[0]
    assert deeper - tiled == 8 * 4096 * 2 * 65536 and tiled < whole - 2 * 14336 * 2 * 65536


def _peaks():
    sizes = (2, False), (2, True), (10, True)
    sizes = [({**memory.LLAMA_8B, "vocab_size": 64, "num_hidden_layers": layers}, tiled) for layers, tiled in sizes]
    return [memory._Step(*each).peak_bytes(65536) for each in sizes]


def test_host(bench):
    tables = bench("host --tokens 32")
    assert len(values(tables["host-call"])) == 2 * 3 * 2
    assert len(values(tables["host-check-2"])) == 4
    assert len(values(tables["host-planning"])) == 3
    balance = values(tables["host-balance"])
    assert balance["causal", "Sharding.balanced"]["worst"] == 1
    assert balance["causal", "Sharding.contiguous"]["worst"] == pytest.approx(15 / 8, rel=0.01)


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("diffusers") is None, reason="needs diffusers")
def test_traffic_beside_diffusers(bench):
    """Every size here is proportional to tokens x heads, so small tensors give the ratios of large ones."""
    pytest.importorskip("diffusers", minversion="0.43")
    tables = bench("traffic --tokens 16 --heads 8", "torch")
    forward, training = values(tables["traffic-forward"]), values(tables["traffic-step"])
    for world in (2, 4, 8):
        case = f"Ulysses {world}"
        assert [rows[case, "cp_kernels"][step.COLLECTIVES] for rows in (forward, training)] == [2, 4]
        assert [rows[case, "diffusers"][step.COLLECTIVES] for rows in (forward, training)] == [4, 8]
        keys_and_values = 2 * 16 * 8 * 128 * 2 / 1e6
        assert training[f"ring {world}", "cp_kernels"][step.SENT] == pytest.approx(3 * (world - 1) * keys_and_values)
    assert training["ring 2", "cp_kernels"]["sent / diffusers"] <= 0.52
    assert training["ring 4", "cp_kernels"]["sent / diffusers"] <= 0.66
    assert forward["ring 8", "cp_kernels"][step.PEAK] == forward["ring 4", "cp_kernels"][step.PEAK]
    assert forward["ring 8", "cp_kernels"]["peak / diffusers"] <= 0.3


@pytest.mark.extended
def test_attention_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = ["attention", "--shape", "llama", "--tokens", "16", "--heads", "8", *QUICK, "diffusers"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "--", "bench", *arguments, "--json", tmp_path / "report.json"]
    subprocess.run(command, cwd=ROOT, check=True)
    (table,) = Report.load(tmp_path / "report.json").tables
    timed = {key for key, row in values(table).items() if TIME in row}
    assert timed == {("ring 2", "torch"), ("ring 2", "cp_kernels, schedule=ring")} | {
        (split, name) for split in ("ring 2", "Ulysses 2") for name in ("cp_kernels", "floor")
    }
    assert table.notes[0].startswith("Fastest split here: ")


@pytest.mark.slow
def test_scale_and_its_check_behind_a_slow_link(bench):
    tables = bench("scale --ranks 512 --tokens 32 --heads 4 --link 1")
    assert "PREDICTION" in tables["scale"].title
    assert len(values(tables["scale"])) == 3 * 2
    *_, check = tables.values()
    skip_without_a_slow_link(check)
    assert list(values(check)) == [("1 Gbit/s", "ring 2"), ("1 Gbit/s", "Ulysses 2")]


@pytest.mark.parametrize(("ring", "ulysses", "tensors_sent"), [(4, 1, 3 * 2 * 3), (1, 4, 8 * 3 / 4)])
def test_a_prediction_tends_to_the_arithmetic_or_to_the_bytes(ring, ulysses, tensors_sent):
    shape = Shape(4096, 4096, 8, 8)
    ideal = CPU._replace(latency=0, call_seconds=0, message_seconds=0, memory_rate=1e30)
    free_link = predict(shape, ring, ulysses, 2, with_rates(ideal, Rates(1, 1e12, 1e12), ring, ulysses))
    assert free_link.seconds == pytest.approx(14 * 1024 * 4096 * 8 * 128 / 1e12)
    assert free_link.seconds == pytest.approx(free_link.floor_seconds)
    free_arithmetic = predict(shape, ring, ulysses, 2, with_rates(ideal, Rates(1e12, 8, 8), ring, ulysses))
    assert free_arithmetic.seconds == pytest.approx(tensors_sent * 1024 * 8 * 128 * 2 / 1e9)


@pytest.mark.parametrize("arguments", [["nothing"], ["--tokens", "0"], ["--ranks", "1"]])
def test_bad_arguments_are_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert "error: " in capsys.readouterr().err
