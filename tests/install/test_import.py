"""What `import cp_kernels` leaves alone, in a fresh interpreter."""

import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest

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


# torch's tables of operators, which get ours. Nothing of torch's is replaced.
OPERATOR_TABLES = {
    "torch.ops.cp_kernels",
    "torch.ops._dir",
    "torch.library._defs",
    "torch.library._impls",
    "torch.jit._builtins._builtin_table",
    "torch.fx.node._side_effectful_functions",
    "torch.fx.experimental.proxy_tensor._side_effectful_functions",  # the same set
}
REGISTRATION = {
    "transformers.modeling_utils.AttentionInterface._global_mapping",
    "transformers.masking_utils.AttentionMaskInterface._global_mapping",
    *(
        f"diffusers.models.attention_dispatch.AttentionBackendName.{name}"
        for name in ("CP_TRITON", "_member_map_", "_member_names_", "_value2member_map_")
    ),
    *(
        f"diffusers.models.attention_dispatch._AttentionBackendRegistry.{name}"
        for name in ("_backends", "_constraints", "_supported_arg_names", "_supports_context_parallel")
    ),
}
# A script may reach these before it chooses "cp_triton" or calls this package.
ENABLE_PARALLELISM = "diffusers.models.modeling_utils.ModelMixin.enable_parallelism"
BARE_CONFIG = "diffusers.models._modeling_parallel.ContextParallelConfig.tensor_parallel_config"


@pytest.mark.extended
def test_it_changes_only_what_registration_needs():
    expected = {name for name in (*REGISTRATION, ENABLE_PARALLELISM) if find_spec(name.partition(".")[0])}
    if find_spec("diffusers") and hasattr(import_module("diffusers"), "TensorParallelConfig"):
        expected.add(BARE_CONFIG)
    command = [sys.executable, "-m", "tests.install.host_changes"]
    changed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.split()
    assert set(changed) - OPERATOR_TABLES == expected
