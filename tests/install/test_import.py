"""What `import cp_kernels` leaves alone, in a fresh interpreter."""

import subprocess
import sys

from tests.install.source import ROOT

SCRIPT = """
import sys
from unittest import mock

import torch

# A build without CUDA cannot initialise it, so the calls that would are watched too.
touching = ("_lazy_init", "is_available", "device_count", "current_device", "get_device_capability")
with mock.patch.multiple(torch.cuda, **dict.fromkeys(touching, mock.DEFAULT)) as watched:
    import cp_kernels

assert [name for name, function in watched.items() if function.called] == []
assert not torch.cuda.is_initialized()
assert {"diffusers", "transformers", "triton"}.isdisjoint(sys.modules)
"""


def test_it_touches_neither_a_host_library_nor_cuda():
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, check=True)
