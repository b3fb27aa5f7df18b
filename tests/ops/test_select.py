import logging
import sys

import pytest
import torch

import cp_kernels.ops
from cp_kernels.ops import NAMES, native_ops, select_ops, why_not
from tests.ops.builds import needs_compiler

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def forget_choices():
    select_ops.cache_clear()
    yield
    select_ops.cache_clear()


def assert_refused(name, device, message):
    assert message in why_not(name, device)
    with pytest.raises(RuntimeError, match=f"ops='{name}' cannot run on {device}: .*{message}"):
        select_ops(name, device)


@needs_compiler
def test_auto_is_cpp_on_a_cpu():
    assert select_ops("auto", CPU) is select_ops("auto", CPU)
    assert select_ops("auto", CPU).name == "cpp"


@pytest.mark.parametrize("name", NAMES)
def test_a_name_is_obeyed_or_refused(name):
    if reason := why_not(name, CPU):
        assert_refused(name, CPU, reason[:20])
    else:
        assert select_ops(name, CPU).name == name


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"'auto', 'triton', 'cuda', 'cpp', 'torch', but got 'numpy'"):
        select_ops("numpy", CPU)


def test_kernels_refuse_another_kind_of_device():
    assert_refused("cuda", CPU, "only tensors on an NVIDIA GPU")
    assert_refused("cpp", torch.device("cuda", 0), "only CPU tensors")
    assert select_ops("auto", torch.device("meta")).name == "torch"


def test_without_the_libraries_auto_says_what_it_lacks_once(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(native_ops, "_FOLDER", tmp_path)
    assert_refused("cpp", CPU, "was not built; put a C")
    assert_refused("cuda", torch.device("cuda", 0), "was not built; put nvcc")
    with caplog.at_level(logging.WARNING, "cp_kernels"):
        assert [select_ops("auto", CPU).name for _ in range(2)] == ["torch", "torch"]
    assert caplog.text.count("was not built") == 1


def test_a_broken_library_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(native_ops, "_FOLDER", tmp_path)
    (tmp_path / "libcp_kernels_cpu.so").write_text("not a library")
    assert_refused("cpp", CPU, "does not load")


@needs_compiler
def test_a_library_of_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(native_ops, "_INTERFACE_VERSION", 0)
    assert_refused("cpp", CPU, "another version of the source")


def test_triton_says_how_to_interpret(monkeypatch):
    from cp_kernels.ops import triton_ops

    monkeypatch.setattr(triton_ops.INTERPRETED, "value", False)
    assert_refused("triton", CPU, "set TRITON_INTERPRET=1")
    monkeypatch.setattr(triton_ops.INTERPRETED, "value", True)
    assert_refused("triton", torch.device("cuda", 0), "unset TRITON_INTERPRET")


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.delattr(cp_kernels.ops, "triton_ops", raising=False)
    monkeypatch.delitem(sys.modules, "cp_kernels.ops.triton_ops", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_refused("triton", CPU, "pip install triton")
