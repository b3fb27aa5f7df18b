"""flash-attn's functions, as `attention` across the ranks. Each of them applies one autograd function."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cp_kernels.sharded_tensor.rules.attention import attend

_FUNCTIONS = {f"FlashAttn{kind}{packing}Func" for kind in ("", "Varlen") for packing in ("", "KVPacked", "QKVPacked")}
# These only tune the kernel, or follow from the other arguments.
_IGNORED = {"deterministic", "is_grad_enabled", "num_splits", "pack_gqa", "sm_margin"}


def flash_attention(function: type, args: tuple[Any, ...]) -> Tensor | None:
    """Return what `function.apply(*args)` would, or None if it is not flash-attn's or asks for something else."""
    if function.__name__ not in _FUNCTIONS or "flash_attn" not in function.__module__:
        return None
    given = dict(zip(_parameters(function), args, strict=False))
    is_varlen = "Varlen" in function.__name__
    if "qkv" in given:
        query, key, value = given.pop("qkv").unbind(-3)
    else:
        query, (key, value) = (
            given.pop("q"),
            given.pop("kv").unbind(-3) if "kv" in given else (given.pop("k"), given.pop("v")),
        )
    window = tuple(-1 if side is None else side for side in given.pop("window_size", None) or (-1, -1))
    options = {
        "causal": bool(given.pop("causal", False)),
        "window": None if window == (-1, -1) else window,
        "scale": given.pop("softmax_scale", None),
        "softcap": given.pop("softcap", None) or None,
        "dropout": given.pop("dropout_p", 0.0),
    }
    if is_varlen:
        ends = [given.pop(name) for name in ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k") if name in given]
        if not (ends[0] is ends[-1] or torch.equal(ends[0], ends[-1])) or int(ends[0][-1]) != query.shape[0]:
            return None
        query, key, value, options["cu_seqlens"] = query[None], key[None], value[None], ends[0]
    others = (x for name, x in given.items() if name not in _IGNORED and not name.startswith("max_seqlen"))
    # flash-attn aligns a causal mask with the last key, and `attention` with the first.
    is_aligned = query.shape[1] == key.shape[1] or not (options["causal"] or options["window"])
    if not is_aligned or any(isinstance(x, Tensor) or x for x in others):
        return None
    has_lse = function.__module__.startswith("flash_attn.cute")  # flash-attn 4 returns None in its place
    out = attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), None, **options).transpose(1, 2)
    out = out[0] if is_varlen else out
    return (out, None) if has_lse else out  # type: ignore[return-value]


@cache
def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function.forward).parameters)[1:]
