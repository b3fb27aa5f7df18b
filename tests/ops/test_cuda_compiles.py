"""The CUDA kernels, compiled for real GPUs."""

import re
import shutil
import subprocess

import pytest

from tests.ops.builds import CSRC
from tests.triton_support.compiler import NVIDIA_TARGETS, inspect_cubin

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.mark.parametrize("target", NVIDIA_TARGETS)
def test_no_spills_and_128_bit_accesses(target, tmp_path):
    if target not in subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split():
        pytest.skip(f"this nvcc has no {target}")
    command = ["nvcc", "-std=c++17", "-cubin", f"-arch={target}", "-Werror=all-warnings", f"-I{CSRC}"]
    subprocess.run([*command, CSRC / "cuda/kernels.cu", "-o", tmp_path / "kernels.cubin"], check=True)
    _, spilled_bytes, sass = inspect_cubin(tmp_path / "kernels.cubin")
    assert spilled_bytes == 0

    kernels = re.split(r"^\.text\.", sass, flags=re.MULTILINE)[1:]
    for name in ("MergeArgsELi8", "AccumulateArgsELi8", "CopyTiles"):  # as the template arguments are mangled
        [code] = [code for code in kernels if name in code.partition(":")[0]]
        assert len(re.findall(r"LDG\.E\.128", code)) >= 4 and len(re.findall(r"STG\.E\.128", code)) >= 4
        assert name == "CopyTiles" or not re.search(r"(LDG|STG)\.E\.(U16|64)", code)
