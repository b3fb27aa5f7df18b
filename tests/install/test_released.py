"""What users stored with a release still opens, and the names that the manual gives as text still work.

The files in release-0.1.0/ are what `python -m bench` saved at commit 640d264, and those in release-0.2.0/ what it and
`cp-kernels tune` saved at 1be9bec. They are never edited.
"""

import json
import math
import re
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cp_kernels
from bench.__main__ import main as bench
from bench.results import Report
from cp_kernels.peers import agreement
from cp_kernels.profile import file
from cp_kernels.runtime.options import read_option

RESULTS = [Path(__file__).parent / release / "bench.json" for release in ("release-0.1.0", "release-0.2.0")]
PROFILE = Path(__file__).parent / "release-0.2.0" / "profile.json"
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


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.parent.name)
def test_a_saved_benchmark_result_is_read_whole_shown_and_plotted(path, tmp_path, capsys):
    saved = json.loads(path.read_text())
    assert asdict(Report.load(path)) == saved
    pytest.importorskip("matplotlib")
    assert bench(["--load", str(path), "--plot", str(tmp_path), "--json", str(tmp_path / "copy.json")]) == 0
    shown = capsys.readouterr().out
    assert all(table["title"] in shown for table in saved["tables"])
    assert {plot.stem for plot in tmp_path.glob("*.png")} == {table["name"] for table in saved["tables"]}
    assert json.loads((tmp_path / "copy.json").read_text()) == saved


def test_a_saved_profile_is_read_whole():
    saved = json.loads(PROFILE.read_text())
    assert json.loads(file.dumps(file.load(PROFILE), saved["environment"])) == saved


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_that_windows_saved_again_is_the_same(encoding, tmp_path):
    report = Report.load(RESULTS[-1])
    for text in report.to_json(indent=2), *[f"# Report\n\n{report.to_markdown_data()}"] * (encoding != "utf-16"):
        (path := tmp_path / "again").write_text(text, encoding, newline="\r\n")
        assert Report.load(path) == report


def test_a_result_with_numbers_that_are_not_finite_is_shown_and_plotted(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    saved = json.loads(RESULTS[0].read_text())
    del saved["tables"][1:]
    rows = [row for row in saved["tables"][0]["rows"] if row["values"]]
    for row, value in zip(rows, [math.nan, math.inf, None], strict=False):
        row["values"] = dict.fromkeys(row["values"], value)
    (path := tmp_path / "result.json").write_text(json.dumps(saved))
    assert bench(["--load", str(path), "--plot", str(tmp_path)]) == 0
    assert {"nan", "inf"} <= set(capsys.readouterr().out.split())


def test_a_damaged_result_is_refused_with_the_cause(tmp_path, capsys):
    text = RESULTS[0].read_text()
    for damaged, cause in (
        (text[: len(text) // 2], "it is cut short"),
        (text.replace('"title"', '"heading"', 1), "tables[0].title is missing"),
        (re.sub(r'"ms": [^,]*', '"ms": "1,5"', text), 'values["ms"] is "1,5"; it must be a number'),
    ):
        (path := tmp_path / "result.json").write_text(damaged)
        with pytest.raises(SystemExit, match="2"):
            bench(["--load", str(path)])
        assert cause in capsys.readouterr().err
