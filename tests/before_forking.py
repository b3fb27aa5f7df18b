"""The last import of the server that forks the ranks. What is done here, no rank has to do."""

import gc
import importlib
import sys
from contextlib import suppress
from pathlib import Path

# What torch.compile imports on its first use. Compiling something here would initialise CUDA, which no fork survives.
import networkx  # noqa: F401
import torch._dynamo.backends.debugging
import torch._inductor.compile_fx
import torch.distributed.tensor
import torch.distributed.tensor.parallel
import torch.export._trace  # noqa: F401

import cp_kernels


def _import_package(folder):
    """The package imports much of itself on first use. An integration is left out if no test imported its library."""
    for path in sorted(folder.rglob("[!_]*.py")):
        parts = path.relative_to(folder).with_suffix("").parts
        if parts[0] != "integrations" or parts[1] in sys.modules:
            with suppress(ImportError):  # a test that needs the module reports that
                importlib.import_module(".".join(["cp_kernels", *parts]))


_import_package(Path(cp_kernels.__file__).parent)
if "transformers" in sys.modules:  # PEFT and `from_pretrained` would compile its thousand regular expressions
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
# A rank's first full collection would walk, and so copy, every object that the imports made.
gc.freeze()
gc.enable()
