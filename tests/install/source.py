"""A clean copy of the source, and commands run on machines that lack a compiler."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
# CMake searches the system's folders as well as PATH, so hiding a compiler takes naming one that does not exist.
NO_NVCC = {"CUDACXX": "/nonexistent/nvcc"}
NO_COMPILER = {"CXX": "/nonexistent/c++", "CC": "/nonexistent/cc", **NO_NVCC}


def copy_source(folder):
    built = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    return shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=built)


def run(*command, cwd, **variables):
    """The command's output. It sees neither the checkout nor the tests' choice of kernels."""
    hidden = ("PYTHONPATH", "TRITON_INTERPRET", "CP_KERNELS_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout
