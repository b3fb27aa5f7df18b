"""What release 0.1.0 (commit 640d264) offered is still there.

In release-0.1.0/, interface.json is what interface.py printed in that commit's checkout, and bench.json is what its
`python -m bench` saved there. Neither is ever edited.
"""

import inspect
import json
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cp_kernels
from bench.__main__ import SUITES
from bench.__main__ import main as bench
from bench.results import Report
from cp_kernels.peers import agreement
from cp_kernels.runtime.options import read_option
from tests.install import interface

RELEASE = Path(__file__).parent / "release-0.1.0"
RELEASED = json.loads((RELEASE / "interface.json").read_text())
VARIABLES = {
    "CP_KERNELS_BLOCK": ("auto", "cudnn", "flash", "native", "triton"),
    "CP_KERNELS_OPS": ("auto", "triton", "cuda", "cpp", "torch"),
}


def _positional(signature):
    return [each for each in signature.parameters.values() if each.kind <= each.VAR_POSITIONAL]


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_function_takes_the_same_arguments(name):
    old = inspect.signature(eval(f"lambda {RELEASED['functions'][name][1:-1]}: None"))
    new = interface.signature(interface.public_objects()[name])
    assert [new.parameters.get(each) for each in old.parameters] == list(old.parameters.values())
    assert _positional(new)[: len(_positional(old))] == _positional(old)
    added = [each for each in new.parameters.values() if each.name not in old.parameters]
    assert all(each.default is not each.empty for each in added)


@pytest.mark.parametrize("name", RELEASED["classes"])
def test_a_class_has_the_same_fields(name):
    old = RELEASED["classes"][name]
    assert interface.fields(interface.public_objects()[name])[: len(old)] == old


@pytest.mark.parametrize("program", RELEASED["programs"])
def test_a_program_takes_the_same_flags(program):
    for host in ("diffusers", "transformers", "peft") if program.startswith("examples") else ():
        pytest.importorskip(host)
    old, new = RELEASED["programs"][program], interface.flags(program)
    for flag, was in old.items():
        now = new[flag]
        assert now["nargs"] == was["nargs"] and now["required"] <= was["required"], flag
        assert now["choices"] is None or set(was["choices"]) <= set(now["choices"]), flag
        if now["choices"] and now["default"] == now["choices"]:  # "all of them" may grow
            assert was["default"] == was["choices"], flag
        else:
            assert now["default"] == was["default"], flag
    commands = {flag.rpartition(" ")[0] for flag in old}
    assert not [flag for flag in new.keys() - old if new[flag]["required"] and flag.rpartition(" ")[0] in commands]


def test_the_suites_extras_commands_and_make_targets():
    assert set(RELEASED["suites"]) <= set(SUITES)
    for kind, names in interface.packaging().items():
        assert set(RELEASED["packaging"][kind]) <= set(names)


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


def test_the_ops_keep_their_names():
    assert set(RELEASED["ops"]) <= set(interface.ops())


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


def test_a_saved_benchmark_result_is_read_shown_and_plotted(tmp_path, capsys):
    path = RELEASE / "bench.json"
    saved = json.loads(path.read_text())
    for table, loaded in zip(saved["tables"], Report.load(path).tables, strict=True):
        assert [row["values"] for row in table["rows"]] == [row.values for row in loaded.rows]
    pytest.importorskip("matplotlib")
    assert bench(["--load", str(path), "--plot", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert all(table["title"] in shown for table in saved["tables"])
    assert {plot.stem for plot in tmp_path.glob("*.png")} == {table["name"] for table in saved["tables"]}
