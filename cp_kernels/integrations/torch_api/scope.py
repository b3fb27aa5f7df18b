"""The stretch of a program in which `scaled_dot_product_attention` runs over the ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cp_kernels.integrations.torch_api import compat
from cp_kernels.integrations.torch_api.layout import BufferLayout
from cp_kernels.integrations.torch_api.sdpa import sharded_sdpa
from cp_kernels.parallel.mesh import Grid

# The compiler shows a mode only the functions in this cached list. Made inside a scope, it would lack SDPA.
torch.overrides.get_overridable_functions()

open_scopes: list["Scope"] = []


class Scope(TorchFunctionMode):
    """Takes SDPA's calls in two ways, since each misses some.

    The mode sees a call through `from torch.nn.functional import ...`. Replacing the function reaches a call inside
    another of torch's functions, such as `nn.MultiheadAttention`'s, where modes are off.
    """

    def __init__(self, grid: Grid, layout: BufferLayout | None, module: nn.Module | None = None) -> None:
        super().__init__()
        self.grid, self.layout = grid, layout
        self.module = module  # whose forward this is, under `_ContextParallel`

    def attend(self, *args: Any, **kwargs: Any) -> Tensor:
        return sharded_sdpa(self.grid, self.layout, *args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.attend if func is compat.SDPA else func)(*args, **(kwargs or {}))

    def open(self) -> None:
        self.replaced = compat.replace_sdpa(self.attend)
        open_scopes.append(self)
        self.__enter__()

    def close(self) -> None:
        self.__exit__(None, None, None)
        open_scopes.pop()
        compat.replace_sdpa(self.replaced)
