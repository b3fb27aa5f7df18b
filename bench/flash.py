"""flash-attn 3 and 4 through their own public functions, as their users call them."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from bench.contenders import as_peer
from bench.problem import Attend, Problem
from bench.race import Contender, Trial, Unavailable

# Each one's module, and the major compute capabilities on which it has a forward and a backward.
PACKAGES = {"flash-attn 3": ("flash_attn_interface", (9,)), "flash-attn 4": ("flash_attn.cute.interface", (9, 10, 11))}


def contenders(problem: Problem, direction: str) -> dict[str, Contender]:
    return {name: partial(_trial, name, problem, direction) for name in PACKAGES}


def _trial(name: str, problem: Problem, direction: str) -> Trial:
    module_name, architectures = PACKAGES[name]
    if problem.device.type != "cuda" or problem.dtype == torch.float32:
        raise Unavailable("it needs a GPU and 16-bit inputs")
    if (major := torch.cuda.get_device_capability(problem.device)[0]) not in architectures:
        raise Unavailable(f"it does not train on compute capability {major}.x")
    try:
        module = import_module(module_name)
    except Exception as error:  # a build for another torch fails in many ways
        raise Unavailable(f"it does not import ({error})") from None
    return as_peer(problem.trial(attention_of(module, problem), direction))


def attention_of(module: ModuleType, problem: Problem) -> Attend:
    """The module's call for the problem's mask, as a function of q, k and v."""
    options = problem.shape.options
    if "mask" in options:
        raise Unavailable("its plain arguments cannot express this mask")
    if boundaries := options.get("cu_seqlens"):
        cu_seqlens = torch.tensor(boundaries, dtype=torch.int32, device=problem.device)
        longest = max(stop - start for start, stop in pairwise(boundaries))
        lengths: dict[str, Any] = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
        lengths |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), longest)
        varlen = partial(_out_of, module.flash_attn_varlen_func, causal=options["causal"], **lengths)
        # Views, whose backward copies nothing. That of x[0] would.
        return lambda *inputs: varlen(*(x.squeeze(0) for x in inputs)).unsqueeze(0)

    window = {"window_size": options["window"]} if "window" in options else {}
    dense = partial(_out_of, module.flash_attn_func, causal=options["causal"], **window)
    if problem.key_mask is None:
        return dense
    valid = int(problem.key_mask.sum())  # the padding is at the end, and is cut off
    return lambda query, key, value: dense(query, key[:, :valid], value[:, :valid])


def _out_of(function: Callable[..., Any], *inputs: Tensor, **options: Any) -> Tensor:
    """Some releases return lse too."""
    result = function(*inputs, **options)
    return result[0] if isinstance(result, tuple) else result
