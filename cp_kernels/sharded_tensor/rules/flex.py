"""`flex_attention`, as `attention` across the ranks.

It never reaches `__torch_function__` in one piece, and models hold it under their own names, or compiled. So the
function object itself gets other code, which every such reference then runs.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from cp_kernels import patches
from cp_kernels.api.attention import attention
from cp_kernels.api.validation import DTYPES
from cp_kernels.compat import tree_map_only
from cp_kernels.sharded_tensor.domain import Domain
from cp_kernels.sharded_tensor.ownership import Ownership, even
from cp_kernels.sharded_tensor.tensor import ShardedTensor, Wrapper, cut, shard, whole

_NAME, _MODULE = "flex_attention", "torch.nn.attention.flex_attention"

RunningDomain = Callable[[], Domain | None]
_running_domains: list[RunningDomain] = []


def split_flex_attention(user: object, running_domain: RunningDomain) -> None:
    """Until `user` is released, split each call that has a sharded operand, or for which there is a running domain.

    `running_domain` returns that of the model which this thread is in, if all its plain tensors are whole.
    """
    if _MODULE in sys.modules:  # importing it is slow, and a model that uses it has done so
        patches.install(_install, user)
        if running_domain not in _running_domains:
            _running_domains.append(running_domain)


def _install(installed: patches.Patches) -> None:
    module = import_module(_MODULE)
    function = module.flex_attention
    while hasattr(function, "__wrapped__"):  # the user has replaced it by a compiled one
        function = function.__wrapped__
    stock = FunctionType(function.__code__, function.__globals__, _NAME, function.__defaults__)
    stock.__kwdefaults__ = function.__kwdefaults__
    split = torch.compiler.disable(_split)  # the host reads the mask

    def route(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        domains: list[Domain | None] = [x.domain for x in (query, key, value) if isinstance(x, Wrapper)]
        for domain in domains or [running() for running in _running_domains]:
            if domain is not None:
                return split(stock, domain, query, key, value, *args, **kwargs)
        return stock(query, key, value, *args, **kwargs)

    installed.set(module, "_cp_kernels_route", route)
    installed.set(function, "__signature__", inspect.signature(function))
    installed.on_undo(_running_domains.clear)
    installed.on_undo(partial(setattr, function, "__code__", function.__code__))
    function.__code__ = _forward_to_route.__code__
    # It transposes the lists of blocks under vmap, which takes no sharded tensor.
    installed.wrap(module.BlockMask, "from_kv_blocks", _with_whole_arguments)


def _forward_to_route(*args: Any, **kwargs: Any) -> Any:
    """This runs with the globals of FlexAttention's module."""
    return _cp_kernels_route(*args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


def _with_whole_arguments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Wrapper, lambda x: whole(x, _NAME), (args, kwargs))
    return function(*args, **kwargs)


def _split(
    stock: Callable[..., Any],
    domain: Domain,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    *others: Any,
    **options: Any,
) -> Any:
    """A `score_mod`, the lse or an unusual operand is left to FlexAttention, on whole tensors."""
    is_usual = query.ndim == key.ndim == value.ndim == 4 and query.dtype == key.dtype == value.dtype in DTYPES
    fits = is_usual and key.shape[0] in (1, query.shape[0]) and (enable_gqa or key.shape[1] == query.shape[1])
    wants_more = any(others[:1]) or options.get("return_lse") or options.get("return_aux") is not None
    if not fits or score_mod is not None or wants_more:
        operands = (whole(x, _NAME) for x in (query, key, value))
        return stock(*operands, score_mod, block_mask, scale, enable_gqa, *others, **options)
    return attend_by_blocks(query, key, value, block_mask, domain, scale=scale)


def attend_by_blocks(query: Tensor, key: Tensor, value: Tensor, mask: Any, domain: Domain, **options: Any) -> Any:
    """`attention` with a `BlockMask`, on (batch, heads, tokens, head_dim), whole or sharded. The result is sharded."""
    queries, keys = _ownership(query, domain), _ownership(key, domain)
    rows = (cut(x, 2, held, _NAME) for x, held in ((query, queries), (key, keys), (value, keys)))
    q, k, v = (x.expand(query.shape[0], -1, -1, -1).transpose(1, 2) for x in rows)
    options = domain.options | options | {"sharding": queries.sharding, "kv_sharding": keys.sharding}
    result = attention(q, k, v, mask=mask, **options)
    return tree_map_only(Tensor, lambda x: shard(x.transpose(1, 2), 2, queries, domain), result)


def _ownership(x: Tensor, domain: Domain) -> Ownership:
    return x.ownership if type(x) is ShardedTensor and x.axis == 2 else even(domain.grid, x.shape[2])
