"""What a user's tools see: docstrings, types and the version."""

import ast
import inspect
import re
import sys
import tomllib
from typing import get_type_hints

import pytest

import cp_kernels
from cp_kernels.api.attention import _Keywords
from tests.install.interface import fields, public_objects
from tests.install.source import ROOT, run

PUBLIC = public_objects()


def _names(classes):
    return [name for name, value in PUBLIC.items() if inspect.isclass(value) == classes]


def _section(docstring, title):
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", docstring, re.MULTILINE)
    return found[1] if found else ""


def _entries(docstring, title):
    """The names before the colons: "left, right: ..." gives two."""
    lines = re.findall(r"^    (\S[\w, *]*):", _section(docstring, title), re.MULTILINE)
    return [name.strip(" *") for line in lines for name in line.split(",")]


def _raised(function):
    """The exceptions that its own body names."""
    tree = ast.parse("if True:\n" + "".join(f" {line}" for line in inspect.getsourcelines(function)[0]))
    calls = (node.exc for node in ast.walk(tree) if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call))
    return {name for call in calls if (name := ast.unparse(call.func)).endswith("Error")}


@pytest.mark.parametrize("name", _names(classes=False))
def test_a_function_documents_its_arguments_result_and_errors(name):
    function = inspect.unwrap(PUBLIC[name])
    docstring, signature = inspect.getdoc(function) or "", inspect.signature(function)
    assert docstring
    arguments = [each for each in signature.parameters if each != "self"]
    assert sorted(_entries(docstring, "Args")) == sorted(arguments)
    is_property = "self" in signature.parameters and not arguments
    if signature.return_annotation is not None and not inspect.isgeneratorfunction(function) and not is_property:
        assert _section(docstring, "Returns")
    assert _raised(function) <= set(_entries(docstring, "Raises"))


@pytest.mark.parametrize("name", _names(classes=True))
def test_a_class_documents_its_fields(name):
    docstring = inspect.getdoc(PUBLIC[name])
    assert not docstring.startswith(f"{name}(")  # what a dataclass has by default
    assert set(fields(PUBLIC[name])) - {"grid"} <= set(_entries(docstring, "Attributes"))


def test_the_overloads_of_attention_list_its_keywords():
    hints = get_type_hints(cp_kernels.attention)
    for name in ("query", "key", "value", "return_lse", "return"):
        del hints[name]
    assert get_type_hints(_Keywords) == hints


TYPED_SCRIPT = """\
from typing import assert_type
from torch import Tensor
from cp_kernels import Mask, Sharding, attention

def calls(x: Tensor, sharding: Sharding, flag: bool) -> None:
    out = attention(
        query=x, key=x, value=x, mesh=None, sharding=sharding, kv_sharding=sharding, causal=True, window=(3, None),
        cu_seqlens=[0, 8], key_mask=x, bias=x, scale=1.0, softcap=30, sinks=x, block="native", ops="torch",
    )
    assert_type(out, Tensor)
    assert_type(attention(x, x, x, mask=Mask.causal(), dropout=0.1, return_lse=True), tuple[Tensor, Tensor])
    assert_type(attention(x, x, x, return_lse=flag), Tensor | tuple[Tensor, Tensor])
    attention(x, x, x, casual=True)  # wrong
    attention(x, x, x, return_lse=True, windows=(3, 0))  # wrong
    attention(x, x, x, window=3)  # wrong
"""


@pytest.mark.slow
def test_mypy_catches_a_misspelt_keyword(tmp_path):
    pytest.importorskip("mypy")
    script = tmp_path / "script.py"
    script.write_text(TYPED_SCRIPT)
    report = "import sys; from mypy import api; print(api.run(sys.argv[1:])[0])"
    output = run(sys.executable, "-c", report, "--follow-imports=silent", script, cwd=ROOT)
    wrong = {number for number, line in enumerate(TYPED_SCRIPT.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"script\.py:(\d+): error", output))) == wrong, output


def test_the_version_is_declared_once_and_nothing_has_an_upper_bound():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert settings["tool"]["setuptools"]["dynamic"]["version"] == {"attr": "cp_kernels.__version__"}
    assert re.fullmatch(r"\d+\.\d+\.\d+", cp_kernels.__version__)
    project = settings["project"]
    extras = [each for extra in project["optional-dependencies"].values() for each in extra]
    for requirement in (project["requires-python"], *project["dependencies"], *extras):
        assert not re.search(r"<|==|~=", requirement.partition(";")[0]), requirement
