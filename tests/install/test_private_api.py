"""Every private name of another library is declared, is there today, and costs one feature when it is gone."""

import ast
import logging
import re
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

import cp_kernels
from cp_kernels.blocks import compat as blocks_compat
from cp_kernels.blocks.flash import libraries
from cp_kernels.integrations import on_import
from cp_kernels.ops.compat import STREAMS
from cp_kernels.private_api import PrivateApi
from cp_kernels.runtime.compat import mark_length_dynamic
from tests.install.source import ROOT, run

SOURCES = sorted(
    path.relative_to(ROOT) for folder in ("cp_kernels", "triton_kernels") for path in (ROOT / folder).rglob("*.py")
)
COMPAT_FILES = [path for path in SOURCES if path.name == "compat.py"]
# Python documents these.
STANDARD = {
    "_replace",
    "_asdict",
    "_fields",
    "_make",
    "_field_defaults",
    "_getframe",
    "_lru_cache_wrapper",
    "_name_",
    "_value_",
}
# What the compat files use with no check, and why that is safe.
UNCHECKED = {
    "marks for the compiler, which a test below compares with torch's": (
        "_dynamo_marked_constant",
        "_dynamo_weak_dynamic_indices",
        "_has_dynamo_dim_marking",
    ),
    "most models lack it, so the method that writes it is checked": ("_ddp_params_and_buffers_to_ignore",),
    "without it, its older name is checked": ("_fsdp_param_groups",),
    "torch 2.9 has no `_ContextParallel` style": (
        () if torch.__version__ >= "2.10" else ("_ContextParallel", "_apply", "_generate_indices")
    ),
    "without it, the head runs on all tokens": ("_loss_function",),
    "only offloaded modules have it, and without it their weights stay unreadable": ("_old_forward",),
    "marks of FSDP1's, without which a parameter is reduced as any other": ("_fsdp_flattened", "_is_flat_param"),
    "hints for the compiler, without which CUDA graphs copy the weights": ("_dynamo_source", "_param_name_to_source"),
    "only a wrapper has it, and without it the wrapper itself is split": ("_fsdp_wrapped_module", "_orig_mod"),
    "a cache that exists only after an evaluation": ("_eval_dataloaders",),
}


def _is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in STANDARD


def _private_parts(dotted):
    return set(filter(_is_private, re.split(r"[.:()]", dotted)))


@cache
def _nodes(path):
    return list(ast.walk(ast.parse((ROOT / path).read_text())))


def _is_on_self(node):
    return ast.unparse(node.value) in ("self", "cls")


def _used(path):
    """The private names that a file imports, reaches on another object, or looks up by a string."""
    for node in _nodes(path):
        if isinstance(node, ast.Attribute) and not _is_on_self(node):
            yield from _private_parts(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                yield from _private_parts(f"{getattr(node, 'module', '')}.{alias.name}")
        elif isinstance(node, ast.Call) and re.search(
            r"(attr|import_module|\.get|\.pop|\.object)$", ast.unparse(node.func)
        ):
            yield from _strings(node.args)
        elif isinstance(node, ast.Subscript):
            yield from _strings([node.slice])


def _strings(nodes):
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _private_parts(node.value)


@cache
def _our_members():
    """Of our own classes."""
    names = set()
    for node in (node for path in SOURCES for node in _nodes(path)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_on_self(node):
            names.add(node.attr)
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, ast.FunctionDef | ast.AnnAssign):
                names.add(getattr(member, "name", None) or ast.unparse(member.target))
    return names


def _foreign(path):
    """The prefix "_cp_" marks what we keep on a host's objects, but for two names of the hosts' own."""
    names = set(_used(path)) - _our_members()
    return {name for name in names if not name.startswith("_cp_") or name in ("_cp_plan", "_cp_options")}


def _import_compat(path):
    if path.parts[1] == "integrations" and path.parts[2] not in ("compat.py", "torch_api"):
        pytest.importorskip({"trainer": "transformers"}.get(path.parts[2], path.parts[2]))
    return import_module(".".join(path.with_suffix("").parts))


def _declarations(module):
    return [value for value in vars(module).values() if isinstance(value, PrivateApi)]


def _declared(module):
    return {part for api in _declarations(module) for name in api.names for part in _private_parts(name)}


def test_only_the_compat_files_use_private_names():
    """The vendors' adapters call private kernels themselves, and decline a call if those are gone."""
    kernels = _declared(blocks_compat).union(*(getattr(each, "functions", ()) for each in libraries.BEST_FIRST))
    kernels.add("_init_fn")  # optional: a custom op's own function
    found = {
        str(path): _foreign(path) - (kernels if path.parts[1] == "blocks" else set())
        for path in SOURCES
        if path not in COMPAT_FILES
    }
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize("path", COMPAT_FILES, ids=str)
def test_a_compat_file_checks_every_private_name_that_it_uses(path):
    checked = _declared(_import_compat(path)).union(*UNCHECKED.values())
    for node in _nodes(path):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith((".require_on", ".why_not_on")):
            checked.update(_strings(node.args))
    assert _foreign(path) - checked == set()


@pytest.mark.parametrize("path", COMPAT_FILES, ids=str)
def test_the_installed_releases_have_every_declared_name(path):
    for api in _declarations(_import_compat(path)):
        if find_spec(api.library) and (api is not STREAMS or torch.version.cuda):
            assert api.why_not() is None


def test_the_marks_for_the_compiler_are_those_that_torch_sets():
    ours, theirs = lambda: None, lambda: None
    cp_kernels.compat.assume_constant_result(ours)
    torch.compiler.assume_constant_result(theirs)
    assert vars(ours) == vars(theirs)
    ours, theirs = torch.ones(2), torch.ones(2)
    mark_length_dynamic(ours)
    torch._dynamo.maybe_mark_dynamic(theirs, 0)
    assert vars(theirs) and vars(theirs).items() <= vars(ours).items()


@pytest.mark.parametrize("name", ["torch:_gone", "torch._gone:name", "torch.nn:Module()._gone"])
def test_the_error_names_the_release_the_feature_and_the_way_out(name):
    api = PrivateApi("torch", "a feature", ("torch:add", name), instead="do without")
    message = rf"torch {re.escape(torch.__version__)} has no torch\S*_gone.* for a feature\. .*, or do without$"
    for call in (api.require, api.guard(print), api.lookup("torch:add")):
        with pytest.raises(RuntimeError, match=message):
            call()


def test_a_guard_adds_nothing_to_a_call():
    api = PrivateApi("torch", "a feature", ("torch:add",))
    assert api.guard(print) is print and api.lookup("torch:add") is torch.add


def test_a_failed_registration_does_not_reach_the_hosts_import(tmp_path, monkeypatch, caplog):
    (tmp_path / "some_host.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(on_import, "_failures", {})
    on_import.when_imported("some_host", lambda: sys.modules["some_host"].Registry)
    with caplog.at_level(logging.WARNING, "cp_kernels"):
        assert import_module("some_host").value == 1
    del sys.modules["some_host"]
    assert re.search("with some_host.*Registry", on_import.why_not_registered("some_host"))
    assert caplog.messages == [on_import.why_not_registered("some_host")]


@pytest.mark.slow
def test_a_removed_name_costs_one_feature():
    for host in ("diffusers", "transformers", "triton"):
        pytest.importorskip(host)
    output = run(
        sys.executable, "-m", "tests.install.moved_names", cwd=ROOT, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES=""
    )
    assert output.endswith("all cases passed\n")


@pytest.mark.extended
def test_the_import_needs_no_declared_name():
    hosts = [host for host in ("torch", "diffusers", "transformers") if find_spec(host)]
    paths = [path for path in COMPAT_FILES if path.parent.name not in ("torchtitan", "trl", "trainer", "accelerate")]
    declarations = [api for path in paths for api in _declarations(_import_compat(path)) if api.library in hosts]
    names = [name for api in declarations if api.why_not() is None for name in api.names]
    names.remove("torch.autograd.function:BackwardCFunction")  # torch itself needs it to register an op's gradient
    removed = int(run(sys.executable, "-m", "tests.install.moved_names", *names, cwd=ROOT))
    assert removed > len(set(names)) / 2
