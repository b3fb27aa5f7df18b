"""One compiled graph for all of a model's blocks, although the first gets whole tensors and the others sharded ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.model import compat
from cp_kernels.model.state import Parallelism, running
from cp_kernels.patches import Patches
from cp_kernels.sharded_tensor.tensor import disguised


def place(modules: list[nn.Module], parallelism: Parallelism, placed: Patches) -> None:
    entries = parallelism.adapter.entries(modules[0])
    for module in modules:
        if module not in entries:
            compat.around_compiled_calls(module, placed, partial(_call, parallelism))


def _call(parallelism: Parallelism, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The compiler's guards compare the types of the arguments."""
    call = running(parallelism)
    if call is None or not (call.sharded and call.tracked) or torch.compiler.is_compiling():
        return compiled(*args, **kwargs)
    forms = {id(x): disguised(x) for x in (*args, *kwargs.values()) if type(x) is Tensor and x.ndim > 2}
    return compiled(*[forms.get(id(x), x) for x in args], **{name: forms.get(id(x), x) for name, x in kwargs.items()})
