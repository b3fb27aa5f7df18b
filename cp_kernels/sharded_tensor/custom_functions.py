"""Custom autograd functions, such as a quantised layer's, run on whole tensors.

Nothing is known about their backward, which need not even be linear. So it gets the unsharded gradient, on every rank.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cp_kernels import patches
from cp_kernels.compat import tree_leaves
from cp_kernels.runtime.adjoints import sum_ranks
from cp_kernels.sharded_tensor import compat
from cp_kernels.sharded_tensor.dispatch import run_whole
from cp_kernels.sharded_tensor.domain import Domain
from cp_kernels.sharded_tensor.rules.flash import flash_attention
from cp_kernels.sharded_tensor.tensor import Wrapper


def gather_for_custom_functions(user: object) -> None:
    """Until `user` is released. They do not go through `__torch_function__`, so this is the only way to see them."""
    patches.install(_patch_apply, user)


def _patch_apply(installed: patches.Patches) -> None:
    compat.wrap_function_apply(installed, _apply)


def _apply(function: type, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wrapper = next((x for x in args if isinstance(x, Wrapper)), None)
    if wrapper is None:
        return apply(*args, **kwargs)
    if not wrapper.domain.is_open:
        return run_whole(apply, args, kwargs, Wrapper)
    if (result := flash_attention(function, args)) is not None:
        return result

    def on_whole(*args: Any, **kwargs: Any) -> Any:
        result = apply(*args, **kwargs)
        outputs = (x for x in tree_leaves(result) if isinstance(x, Tensor))
        if node := next((x.grad_fn for x in outputs if isinstance(x.grad_fn, compat.FunctionNode)), None):
            _give_whole_gradients(node, wrapper.domain)
        return result

    on_whole.__name__ = function.__name__
    return run_whole(on_whole, args, kwargs, Wrapper)


def _give_whole_gradients(node: Any, domain: Domain) -> None:
    grid = domain.grid
    share = domain.gradient_factor / grid.world  # of a gradient that every rank has whole

    def add_up(gradients: Any) -> Any:
        return tuple([None if x is None else sum_ranks(x, grid) / (share * grid.world) for x in gradients])

    node.register_prehook(add_up)
    node.register_hook(lambda gradients, _: tuple([None if x is None else x * share for x in gradients]))
