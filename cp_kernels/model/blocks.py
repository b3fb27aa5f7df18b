"""Finding a model's attention modules, and the repeated blocks around them."""

import inspect
import re
from functools import lru_cache
from typing import Any

from torch import nn

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_NAMED = re.compile("(Attention|Attn)(Module)?$")
_PROJECTIONS = ("qkv", "to_qkv", "qkv_proj", "Wqkv", "c_attn", "wq")
_CALLED = re.compile(r"scaled_dot_product_attention|flex_attention|flash_attn_\w*func")


def is_attention(module: nn.Module) -> bool:
    """By its name, its layers' names, or a function that its class mentions. A miss costs only speed."""
    kind: type = type(module)
    has_projections = any(name in _PROJECTIONS for name, _ in module.named_children())
    return "processor" in vars(module) or has_projections or _is_attention(kind)


@lru_cache(1024)
def _is_attention(kind: type) -> bool:
    return any(_NAMED.search(base.__name__) for base in kind.__mro__) or any(
        map(_CALLED.fullmatch, names_in_methods(kind))
    )


def names_in_methods(kind: Any) -> set[str]:
    """Return the globals and attributes that the methods of a class and of its bases mention."""
    members = (
        each.__func__ if isinstance(each, staticmethod) else each
        for base in kind.__mro__
        for each in vars(base).values()
    )
    methods = (inspect.unwrap(each) for each in members if inspect.isfunction(each))
    return {name for each in methods if inspect.isfunction(each) for name in each.__code__.co_names}


def attends(module: nn.Module) -> bool:
    return any(map(is_attention, module.modules()))


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the members of its lists that attend."""
    lists = (module for module in model.modules() if isinstance(module, _LISTS))
    return list(dict.fromkeys(block for blocks in lists for block in blocks.children() if attends(block)))


def innermost_blocks(module: nn.Module) -> list[nn.Module]:
    """Return, for each attention, the nearest member of a list around it, or else the attention itself."""
    found: list[nn.Module] = []
    for child in filter(attends, module.children()):
        holds_blocks = any(attends(each) for each in child.modules() if isinstance(each, _LISTS))
        is_block = not holds_blocks and (isinstance(module, _LISTS) or is_attention(child))
        found += [child] if is_block else innermost_blocks(child)
    return found
