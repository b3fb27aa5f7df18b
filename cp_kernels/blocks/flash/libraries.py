"""One calling convention for the four flash attentions: flash-attn 4, 3 and 2, and the copy of 2 inside torch.

Read in flash-attn 2.8.3 and 2.8.4, in their `hopper` folders (flash-attn 3), in flash-attn-4 4.0.0b43 and in torch
2.13. All take (batch, tokens, heads, dim), or (all tokens, heads, dim) with int32 boundaries. They return lse as
(batch, heads, tokens) or (heads, all tokens), and need it contiguous in backward. Causality and windows align
bottom-right.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from cp_kernels.blocks import compat, vendor
from cp_kernels.blocks.contract import KernelRequest
from cp_kernels.blocks.flash import hub
from cp_kernels.blocks.sequences import Lengths

aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]

_MLA = 192, 128  # the head sizes of q and v in multi-head latent attention, which 3 and 4 have kernels for
_LARGEST_HEAD = 256


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    softcap: float | None
    causal: bool
    window: tuple[int, int] | None
    lengths: Lengths | None = None  # whose maxima may be too large


class Library(ABC):
    name: str

    @property
    def takes_lengths(self) -> bool:
        """Whether it has a variable-length entry, with lse as (heads, all tokens)."""
        return True

    def head_dims(self, head_dim: int, value_dim: int, grouped: bool, major: int) -> tuple[int, int]:
        """The sizes to pad to, from multiples of 8. `grouped` K/V have fewer heads, and `major` is the GPU's."""
        return (max(head_dim, value_dim),) * 2

    @abstractmethod
    def why_not(self, request: KernelRequest, head_dim: int) -> str | None:
        """`head_dim` is the padded size of q and k. That of v is no larger."""

    @abstractmethod
    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def backward(self, problem: Problem, out: Tensor, dout: Tensor, lse: Tensor) -> Gradients: ...


class TorchFlash(Library):
    name = "torch"

    @property
    def takes_lengths(self) -> bool:
        # On ROCm that lse is (batch, heads, longest) in some builds, and the version does not say in which.
        return torch.version.hip is None

    def why_not(self, request: KernelRequest, head_dim: int) -> str | None:
        if request.softcap:
            return vendor.NO_SOFTCAP
        if request.window and torch.version.hip is not None:
            return 'some ROCm builds of it ignore a window; use block="triton" or "native"'
        can_use = torch.backends.cuda.can_use_flash_attention
        return compat.TORCH_FLASH.why_not() or vendor.why_torch_declines(
            SDPBackend.FLASH_ATTENTION, can_use, request, (head_dim, head_dim), biased=False
        )

    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._flash_attention_forward.default(
            *problem[:3], *self._lengths(problem), 0.0, problem.causal, False, **self._options(problem)
        )
        return out, lse

    def backward(self, problem: Problem, out: Tensor, dout: Tensor, lse: Tensor) -> Gradients:
        seed = lse.new_empty(2, dtype=torch.uint64)  # read only for dropout
        return aten._flash_attention_backward.default(
            dout,
            *problem[:3],
            out,
            lse,
            *self._lengths(problem),
            0.0,
            problem.causal,
            seed,
            seed,
            **self._options(problem),
        )

    def _lengths(self, problem: Problem) -> tuple[Tensor | None, Tensor | None, int, int]:
        return problem.lengths or (None, None, problem.q.shape[1], problem.k.shape[1])

    def _options(self, problem: Problem) -> dict[str, Any]:
        left, right = problem.window or (None, None)
        return {"scale": problem.scale, "window_size_left": left, "window_size_right": right}


class Package(Library):
    """A flash-attn, installed or loaded from the Hub. Arguments go by keyword, since releases order them otherwise."""

    module_name: str
    hub_names: tuple[str, ...]  # of its builds for Hugging Face's `kernels` package
    architectures: tuple[int, ...]  # major compute capabilities, for forward and backward
    no_window: int | None = -1
    functions: tuple[str, ...]  # the private ones that are called
    version_probe: tuple[str, str]  # a function, and a parameter that it has in the releases that were read

    @cached_property
    def module(self) -> ModuleType:
        try:
            return import_module(self.module_name)
        except Exception:
            if (loaded := hub.loaded_module(self.hub_names, self.module_name.rpartition(".")[2])) is None:
                raise
            return loaded

    def why_not(self, request: KernelRequest, head_dim: int) -> str | None:
        if (major := request.capability[0]) not in self.architectures:
            return f"it does not train on compute capability {major}.x"
        try:
            module = self.module
        except Exception as error:  # a build for another torch fails in many ways
            return f"importing {self.module_name} failed ({error}); install {self.name} to use it"
        if reason := compat.FLASH_ATTN.why_not_on(module, *self.functions):
            return reason
        if self.version_probe[1] not in _parameters(getattr(module, self.version_probe[0])):
            return f"this release's {self.version_probe[0]} has no {self.version_probe[1]}; upgrade it"
        if head_dim > _LARGEST_HEAD:
            return f'it takes heads of at most {_LARGEST_HEAD}, not {head_dim}; use block="auto"'
        return None

    def options(self, problem: Problem) -> dict[str, Any]:
        left, right = problem.window or (self.no_window, self.no_window)
        return {
            "q": problem.q,
            "k": problem.k,
            "v": problem.v,
            "softmax_scale": problem.scale,
            "softcap": problem.softcap or 0.0,
            "causal": problem.causal,
            "window_size_left": left,
            "window_size_right": right,
            **(problem.lengths._asdict() if problem.lengths else {}),
        }

    def run_backward(self, function: Any, problem: Problem, out: Tensor, dout: Tensor, lse: Tensor) -> Gradients:
        """2 and 3 write into gradients that the caller allocates."""
        dq, dk, dv = (x.new_empty(x.shape) for x in (problem.q, problem.k, problem.v))
        deterministic = torch.are_deterministic_algorithms_enabled()
        options = self.options(problem)
        function(dout=dout, out=out, softmax_lse=lse, dq=dq, dk=dk, dv=dv, deterministic=deterministic, **options)
        return dq, dk, dv


class FlashAttention2(Package):
    name = "flash-attn 2"
    module_name = "flash_attn.flash_attn_interface"
    hub_names = ("flash-attn2",)
    functions = (
        "_flash_attn_forward",
        "_flash_attn_backward",
        "_flash_attn_varlen_forward",
        "_flash_attn_varlen_backward",
    )
    version_probe = ("_flash_attn_forward", "window_size_left")  # from 2.7
    architectures = (8, 9, 10, 11, 12)

    def options(self, problem: Problem) -> dict[str, Any]:
        return {**super().options(problem), "dropout_p": 0.0, "alibi_slopes": None}

    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]:
        function = self.module._flash_attn_varlen_forward if problem.lengths else self.module._flash_attn_forward
        out, lse, *_ = function(return_softmax=False, **self.options(problem))
        return out, lse

    def backward(self, problem: Problem, out: Tensor, dout: Tensor, lse: Tensor) -> Gradients:
        function = self.module._flash_attn_varlen_backward if problem.lengths else self.module._flash_attn_backward
        return self.run_backward(function, problem, out, dout, lse)


class FlashAttention3(Package):
    name = "flash-attn 3"
    module_name = "flash_attn_interface"
    hub_names = ("flash-attn3", "vllm-flash-attn3")
    functions = ("_flash_attn_forward", "_flash_attn_backward")
    version_probe = ("_flash_attn_backward", "cu_seqlens_q")
    architectures = (9,)

    def head_dims(self, head_dim: int, value_dim: int, grouped: bool, major: int) -> tuple[int, int]:
        return _MLA if _suits_mla(head_dim, value_dim) else super().head_dims(head_dim, value_dim, grouped, major)

    def why_not(self, request: KernelRequest, head_dim: int) -> str | None:
        reason = super().why_not(request, head_dim)
        if reason is None and request.training and request.deterministic and head_dim > 192:
            return f'its deterministic backward takes heads of at most 192, not {head_dim}; use block="auto"'
        return reason

    def forward(self, problem: Problem, **descales: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self._call(self.module._flash_attn_forward, **self.options(problem), **descales)
        return out, lse

    def backward(self, problem: Problem, out: Tensor, dout: Tensor, lse: Tensor) -> Gradients:
        function = partial(self._call, self.module._flash_attn_backward)
        return self.run_backward(function, problem, out, dout, lse)

    @staticmethod
    def _call(function: Any, **options: Any) -> Any:
        """Until 2.8.3 the window is a pair and unused tensors have no default. Later, backward says `is_causal`."""
        parameters = _parameters(function)
        if "window_size" in parameters:
            options["window_size"] = options.pop("window_size_left"), options.pop("window_size_right")
        if "is_causal" in parameters:
            options["is_causal"] = options.pop("causal")
        unused = {name: None for name, parameter in parameters.items() if parameter.default is parameter.empty}
        return function(**(unused | options))


class FlashAttention4(Package):
    name = "flash-attn 4"
    module_name = "flash_attn.cute.interface"
    hub_names = ("flash-attn4",)
    functions = ("_flash_attn_fwd", "_flash_attn_bwd")
    # From 4.0.0b5. Before, backward on Hopper takes no window and no lengths.
    version_probe = ("_flash_attn_bwd", "dlse")
    architectures = (9, 10, 11)
    no_window = None

    def head_dims(self, head_dim: int, value_dim: int, grouped: bool, major: int) -> tuple[int, int]:
        """Hopper's backward needs equal sizes for grouped heads. Beyond 128, Blackwell has only two pairs of sizes."""
        if _suits_mla(head_dim, value_dim) and not (grouped and major == 9):
            return _MLA
        widest = max(head_dim, value_dim)
        return (widest if widest <= 128 or major == 9 else max(widest, _LARGEST_HEAD),) * 2

    def why_not(self, request: KernelRequest, head_dim: int) -> str | None:
        """Before 4.0.0b9 its softcap is another function, which backward ignores, and before b24 it has no backward
        with lengths. The next change in the parameters is in b26. Up to b36, Blackwell has a separate kernel for heads
        of 256."""
        if reason := super().why_not(request, head_dim):
            return reason
        parameters = _parameters(self.module._flash_attn_bwd)
        if request.softcap and "learnable_sink" not in parameters:
            return 'its softcap needs flash-attn-4 4.0.0b26 or later; upgrade it, or use block="triton"'
        if head_dim > 128 and "config" not in parameters:
            return 'heads above 128 need flash-attn-4 4.0.0b40 or later; upgrade it, or use block="auto"'
        return None

    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self.module._flash_attn_fwd(return_lse=True, **self.options(problem))
        return out, lse

    def backward(self, problem: Problem, out: Tensor, dout: Tensor, lse: Tensor) -> Gradients:
        deterministic = torch.are_deterministic_algorithms_enabled()
        options = self.options(problem)
        dq, dk, dv, *_ = self.module._flash_attn_bwd(
            out=out, dout=dout, lse=lse, deterministic=deterministic, **options
        )
        return dq, dk, dv


def _suits_mla(head_dim: int, value_dim: int) -> bool:
    return value_dim <= _MLA[1] < head_dim <= _MLA[0]


@lru_cache(maxsize=16)
def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(function, "_init_fn", function)).parameters  # a custom op wraps its function


FLASH_ATTENTION_3 = FlashAttention3()
BEST_FIRST = (FlashAttention4(), FLASH_ATTENTION_3, FlashAttention2(), TorchFlash())
