"""Finding a flash-attn that Hugging Face's `kernels` package has loaded. Nothing is imported or downloaded for it."""

import sys
from collections.abc import Collection
from types import ModuleType


def loaded_module(names: Collection[str], submodule: str) -> ModuleType | None:
    """That submodule of the first loaded kernel with one of these names, such as "flash-attn3"; or None."""
    # Early releases keep no list, and a user's own module may be called `kernels`.
    for kernel in getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)():
        if str(kernel.metadata.name) in names and hasattr(kernel.module, submodule):
            return getattr(kernel.module, submodule)
    return None
