"""The C++ kernels and the CUDA kernels' bodies under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ops.builds import PREBUILT, SOURCES, build, needs_compiler

pytestmark = [needs_compiler, pytest.mark.slow]

OVERRUN = """
import torch
from tests.ops.builds import CudaOnHost
short, long = torch.ones(1, 1, 1, 64), torch.ones(1, 1, 1, 72)
CudaOnHost(False)._launch_accumulate((long, short), long, long.device)
"""


@pytest.fixture(scope="module")
def run_sanitized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    for name in SOURCES:
        build(name, folder, "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    # The runtime must come first in Python, which was built without it, and needs libstdc++ to follow exceptions.
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {**os.environ, PREBUILT: str(folder), "LD_PRELOAD": " ".join(preload), "ASAN_OPTIONS": "detect_leaks=0"}
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], cwd=Path(__file__).parents[2], env=variables, capture_output=True, text=True
    )


def test_the_kernels_are_clean(run_sanitized):
    run = run_sanitized("-m", "pytest", "tests/ops", "-qs", "-k", "cpp-cpu or cpp_baseline or threads_forwards")
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]


def test_an_overrun_would_be_caught(run_sanitized):
    assert "heap-buffer-overflow" in run_sanitized("-c", OVERRUN).stderr
