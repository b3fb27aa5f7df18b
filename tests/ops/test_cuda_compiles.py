"""The CUDA kernels, compiled for real GPUs."""

import itertools
import re
import shutil
import subprocess

import pytest

from tests.marks import all_extended_but
from tests.ops.builds import CSRC
from tests.ops.sass import late_loads
from tests.triton_support.compiler import NVIDIA_TARGETS, inspect_cubin

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.mark.parametrize("target", all_extended_but(NVIDIA_TARGETS, "sm_90"))
def test_no_spills_and_128_bit_accesses_in_flight_together(target, tmp_path):
    if target not in subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split():
        pytest.skip(f"this nvcc has no {target}")
    command = ["nvcc", "-std=c++17", "-cubin", f"-arch={target}", "-Werror=all-warnings", f"-I{CSRC}"]
    subprocess.run([*command, CSRC / "cuda/kernels.cu", "-o", tmp_path / "kernels.cubin"], check=True)
    _, spilled_bytes, sass = inspect_cubin(tmp_path / "kernels.cubin")
    assert spilled_bytes == 0

    kernels = re.split(r"^\.text\.", sass, flags=re.MULTILINE)[1:]

    def kernel(name):  # as the template arguments are mangled
        [code] = [code for code in kernels if name in code.partition(":")[0]]
        assert code.count("LDG.E.128") >= 4 and code.count("STG.E.128") >= 4
        return code

    kernel("CopyTiles")
    for arguments, capacity in itertools.product(("MergeArgs", "AccumulateArgs"), (2, 4, 8)):
        code = kernel(f"{arguments}ELi8ELi{capacity}E")
        assert code.count("LDG.E.128") == 2 * capacity  # an fp32 term takes two
        assert not re.search(r"(LDG|STG)\.E\.(U8|U16|64)", code)
        assert late_loads(code) == 0
