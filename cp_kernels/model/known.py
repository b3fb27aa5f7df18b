"""Which code may run on plain tensors of a rank's tokens. All other code gets sharded tensors."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from torch import nn

from cp_kernels.model import compat
from cp_kernels.model.hosts import HOSTS
from cp_kernels.sharded_tensor.rules.quantized import treats_tokens_alike

# Their hooks, wrappers and layers treat each token alike, and draw random numbers only for each token.
_PACKAGES = ("torch", "cp_kernels", "accelerate", "deepspeed", "liger_kernel", "trl", "bitsandbytes", "kernels")
_BASES = ("builtins", "abc", "typing", "huggingface_hub")
# The files of `torch.nn.modules` whose layers mix the positions of a dim other than the last.
_MIXING_FILES = ("batchnorm", "conv", "fold", "instancenorm", "padding", "pooling", "rnn", "transformer", "upsampling")
_MIXING = (nn.GroupNorm, nn.LocalResponseNorm, nn.MultiheadAttention, nn.Softmax, nn.LogSoftmax, nn.Softmin)


def is_known_code(function: Callable[..., Any], package: str) -> bool:
    """Whether a hook or a forward is from `package`, the model's host, or from a library that only wraps models."""
    function = compat.innermost_forward(function)
    if isinstance(function, partial):  # torch's `checkpoint`, say, may run anything
        return is_known_code(function.func, package) and not compat.module_of(function).startswith("torch.")
    # `functools.wraps` hides a wrapper's module, and a decorator's globals hide the function's.
    home = compat.module_of(function)
    names = home, getattr(function, "__globals__", {}).get("__name__", home)
    return all(name.partition(".")[0] in (*_PACKAGES, package) for name in names)


def is_known_layer(module: nn.Module, package: str) -> bool:
    """Whether the module's own forward is known. Its hooks and its children are not looked at."""
    kind: Any = type(module)
    verdict = next((found for host in HOSTS if (found := host.knows(module)) is not None), None)
    if verdict is None:
        verdict = _is_known_class(kind, package) and is_known_code(kind.forward, package)
    if not verdict:
        return False
    # accelerate's hook keeps the earlier forward under the second name.
    forwards = (
        compat.innermost_forward(vars(module)[name]) for name in ("forward", "_old_forward") if name in vars(module)
    )
    own = [each for each in forwards if getattr(each, "__func__", None) is not kind.forward]
    weights = compat.own_weights(module, with_buffers=False).values()
    return all(is_known_code(each, package) for each in own) and all(map(treats_tokens_alike, weights))


def mixes_tokens(module: nn.Module) -> bool:
    """Whether it is one of torch's layers that would mix a block's tokens, or drop them all together."""
    homes = {kind.__module__.removeprefix("torch.nn.modules.") for kind in type(module).__mro__}
    drops_channels = "dropout" in homes and not isinstance(module, nn.Dropout)
    return isinstance(module, _MIXING) or drops_channels or not homes.isdisjoint(_MIXING_FILES)


@lru_cache(1024)
def _is_known_class(kind: type, package: str) -> bool:
    if kind.__name__ == "Linear8bitLt":  # it picks its outlier features from all tokens
        return False
    return all(base.__module__.partition(".")[0] in (*_PACKAGES, *_BASES, package) for base in kind.__mro__)
