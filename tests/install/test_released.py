"""What users stored with a release still opens, and the names that the manual gives as text still work.

release-0.1.0/ holds what commit 640d264 saved, and release-0.2.0/ what 1be9bec did. These files are never edited.
"""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cp_kernels
from bench.__main__ import main as bench
from bench.results import Report
from cp_kernels.peers import agreement
from cp_kernels.profile import active, file
from cp_kernels.runtime.options import read_option

FOLDER = Path(__file__).parent
VARIABLES = {
    "CP_KERNELS_BLOCK": ("auto", "cudnn", "flash", "native", "triton"),
    "CP_KERNELS_OPS": ("auto", "triton", "cuda", "cpp", "torch"),
}


@pytest.mark.parametrize("variable", VARIABLES)
def test_a_variable_still_chooses_the_kernels(monkeypatch, variable):
    for value in VARIABLES[variable]:
        monkeypatch.setenv(variable, value)
        assert read_option(variable.rpartition("_")[2].lower(), None) == value
    monkeypatch.setenv(variable, "unknown")
    with pytest.raises(ValueError, match=f"{variable} is 'unknown'"):
        cp_kernels.attention(*torch.ones(3, 1, 2, 1, 8))


def test_a_variable_still_switches_the_ranks_comparison(monkeypatch):
    for value in "01":
        monkeypatch.setenv("CP_KERNELS_CHECK", value)
        assert agreement.is_enabled() == (value == "1")


def test_selective_checkpointing_still_saves_the_op_by_its_name():
    def forward_calls(saved):
        x = torch.randn(1, 4, 1, 8, requires_grad=True)
        options = {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(saved)}
        out = checkpoint(lambda x: cp_kernels.attention(x, x, x).sin(), x, **options)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            out.sum().backward()
        return [event.name for event in profile.events()].count("aten::_scaled_dot_product_flash_attention_for_cpu")

    assert forward_calls([]) == 1
    assert forward_calls([torch.ops.cp_kernels.attention_forward.default]) == 0


def test_a_saved_profile_is_read(monkeypatch):
    monkeypatch.setenv("CP_KERNELS_PROFILE", str(path := FOLDER / "release-0.2.0/profile.json"))
    written = json.loads(file.dumps(active.named(), {}))
    assert written == json.loads(path.read_text()) | {"environment": {}}


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_saved_benchmark_result_is_read_shown_and_plotted(release, tmp_path, capsys):
    path = FOLDER / f"release-{release}/bench.json"
    saved = json.loads(path.read_text())
    for table, loaded in zip(saved["tables"], Report.load(path).tables, strict=True):
        assert [row["values"] for row in table["rows"]] == [row.values for row in loaded.rows]
    pytest.importorskip("matplotlib")
    assert bench(["--load", str(path), "--plot", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert all(table["title"] in shown for table in saved["tables"])
    assert {plot.stem for plot in tmp_path.glob("*.png")} == {table["name"] for table in saved["tables"]}
