"""What a wheel holds, when built from the sdist. No network is needed."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.install.source import NO_COMPILER, NO_NVCC, copy_source, run

LIBRARY = "cp_kernels/ops/libcp_kernels_cpu.so"


def build_wheel(folder, variables):
    source = copy_source(folder)
    run(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", cwd=source, **variables)
    [wheel] = source.glob("dist/*.whl")
    return source, wheel, set(zipfile.ZipFile(wheel).namelist())


def test_without_a_compiler_it_holds_the_whole_package_and_nothing_else(tmp_path):
    source, _, names = build_wheel(tmp_path, NO_COMPILER)
    modules = {str(path.relative_to(source)) for path in source.glob("cp_kernels/**/*.py")}
    modules |= {f"cp_kernels/{path.relative_to(source)}" for path in source.glob("triton_kernels/**/*.py")}
    assert {name for name in names if ".dist-info/" not in name} == modules | {"cp_kernels/py.typed"}


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_without_nvcc_it_holds_a_library_tied_to_neither_torch_nor_python(tmp_path):
    _, wheel, names = build_wheel(tmp_path, NO_NVCC)
    assert {name for name in names if name.endswith(".so")} == {LIBRARY}
    assert "-py3-none-" in wheel.name and not wheel.name.endswith("-any.whl")
    library = zipfile.ZipFile(wheel).extract(LIBRARY, tmp_path)
    needs = subprocess.check_output(["readelf", "--dynamic", "--dyn-syms", "--wide", library], text=True)
    assert "libgomp" in needs and not any(name in needs for name in ("torch", "c10", "python", " Py"))
