"""Real installs with pip into clean environments, which then run `cp-kernels check` and the demo.

Builds are isolated, so they fetch setuptools, CMake and Ninja. The large dependencies are linked, not fetched.
"""

import json
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.install.source import NO_COMPILER, NO_NVCC, ROOT, copy_source, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

DESCRIBE = """
import importlib.metadata, importlib.util, json, pathlib, cp_kernels, cp_kernels.triton_kernels.merge
package = pathlib.Path(cp_kernels.__file__).parent
leaked = [name for name in ("triton_kernels", "csrc", "tests", "bench") if importlib.util.find_spec(name)]
assert importlib.metadata.version("cp-kernels") == cp_kernels.__version__
print(json.dumps([str(package), sorted(path.stem for path in package.glob("ops/*.so")), leaked]))
"""


def make_environment(folder, without=()):
    venv.create(folder / "venv", symlinks=True)
    [packages] = folder.glob("venv/lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("cp_kernels", "__editable__", "__pycache__", "tests", *without)):
            (packages / entry.name).symlink_to(entry)
    return folder / "venv/bin"


def requirement(kind, folder):
    source = copy_source(folder)
    if kind == "editable":
        return "--editable", source
    if kind == "git":
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Test")):
            run("git", *command, cwd=source)
        return (f"git+{source.as_uri()}",)
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", folder / "dist", cwd=source)
    shutil.rmtree(source)
    return tuple(folder.glob("dist/*"))


def check(programs, folder):
    """`cp-kernels check` passes. Returns what it says of the C++ kernels."""
    report = json.loads(run(programs / "cp-kernels", "check", "--json", cwd=folder, CUDA_VISIBLE_DEVICES=""))
    return [result for result in report["results"] if result["kernel"] == "cpp"]


@pytest.mark.parametrize(
    ("kind", "variables"),
    [("wheel", {}), ("sdist", NO_NVCC), ("git", NO_NVCC), ("editable", NO_NVCC), ("sdist", NO_COMPILER)],
    ids=["wheel", "sdist without nvcc", "git without nvcc", "editable without nvcc", "sdist without a compiler"],
)
def test_the_check_and_the_demo_run(tmp_path, kind, variables):
    pytest.importorskip("diffusers")
    programs = make_environment(tmp_path)
    run(programs / "python", "-m", "pip", "install", *requirement(kind, tmp_path), cwd=tmp_path, **variables)

    package, libraries, leaked = json.loads(run(programs / "python", "-c", DESCRIBE, cwd=programs))
    has_cpp, has_cuda = "CXX" not in variables, "CUDACXX" not in variables and bool(shutil.which("nvcc"))
    assert Path(package).is_relative_to(tmp_path) and not leaked
    assert libraries == ["libcp_kernels_cpu"] * has_cpp + ["libcp_kernels_cuda"] * has_cuda

    results = check(programs, tmp_path)
    assert {result["status"] for result in results} == {"passed" if has_cpp else "unavailable"}
    assert has_cpp or "C++17 compiler" in results[0]["detail"]

    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    demo = shutil.copy(ROOT / "examples/demo.py", tmp_path)
    output = run(programs / "python", *torchrun, demo, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert ("ops=cpp" if has_cpp else "ops=torch") in output


def test_the_check_needs_neither_host_library(tmp_path):
    programs = make_environment(tmp_path, without=("diffusers", "transformers", "accelerate", "peft"))
    run(programs / "python", "-m", "pip", "install", copy_source(tmp_path), cwd=tmp_path, **NO_NVCC)
    assert {result["status"] for result in check(programs, tmp_path)} == {"passed"}
