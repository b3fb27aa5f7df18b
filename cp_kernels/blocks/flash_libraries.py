"""One calling convention for the four flash attentions: flash-attn 4, 3 and 2, and the copy of 2 inside torch.

Read in flash-attn 2.8.4 and its `hopper` (3.0.0) and `cute` (4) folders, and in torch 2.13. All four take
(batch, tokens, heads, dim), or (all tokens, heads, dim) with int32 boundaries. They return lse as (batch, heads,
tokens) or (heads, all tokens), and need it contiguous in backward. Causality and windows align bottom-right.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from cp_kernels.blocks import vendor
from cp_kernels.blocks.contract import Call

aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]


class Lengths(NamedTuple):
    """The sequences of a variable-length call, under flash-attn's names. The maxima may be too large."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    softcap: float | None
    causal: bool
    window: tuple[int, int] | None
    lengths: Lengths | None = None


class Library(ABC):
    name: str

    @abstractmethod
    def why_not(self, call: Call, head_dim: int) -> str | None:
        """`head_dim` is the padded size of q, k and v."""

    @abstractmethod
    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def backward(self, problem: Problem, out: Tensor, dout: Tensor, lse: Tensor) -> Gradients: ...


class TorchFlash(Library):
    name = "torch"

    def why_not(self, call: Call, head_dim: int) -> str | None:
        if call.softcap:
            return vendor.NO_SOFTCAP
        can_use = torch.backends.cuda.can_use_flash_attention
        return vendor.why_torch_declines(SDPBackend.FLASH_ATTENTION, can_use, call, (head_dim, head_dim), biased=False)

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
    """An installed flash-attn. Arguments go by keyword, since their order changes between releases."""

    module_name: str
    architectures: tuple[int, ...]  # major compute capabilities, for forward and backward
    largest_head: int
    no_window: int | None = -1

    @cached_property
    def module(self) -> ModuleType:
        return import_module(self.module_name)

    def why_not(self, call: Call, head_dim: int) -> str | None:
        try:
            self.module  # noqa: B018
        except Exception as error:  # a build for another torch fails in many ways
            return f"importing {self.module_name} failed ({error}); install it, or use torch's own flash kernel"
        if (major := torch.cuda.get_device_capability(call.device)[0]) not in self.architectures:
            return f"it does not train on compute capability {major}.x"
        if head_dim > self.largest_head:
            return f'it takes heads of at most {self.largest_head}, not {head_dim}; use block="auto"'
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

    def run_backward(
        self, function: Any, options: dict[str, Any], problem: Problem, out: Tensor, dout: Tensor, lse: Tensor
    ) -> Gradients:
        """2 and 3 write into gradients that the caller brings."""
        dq, dk, dv = (x.new_empty(x.shape) for x in (problem.q, problem.k, problem.v))
        deterministic = torch.are_deterministic_algorithms_enabled()
        function(dout=dout, out=out, softmax_lse=lse, dq=dq, dk=dk, dv=dv, deterministic=deterministic, **options)
        return dq, dk, dv


class FlashAttention2(Package):
    name = "flash-attn 2"
    module_name = "flash_attn.flash_attn_interface"
    architectures = (8, 9, 10, 11, 12)
    largest_head = 256

    def options(self, problem: Problem) -> dict[str, Any]:
        return {**super().options(problem), "dropout_p": 0.0, "alibi_slopes": None}

    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]:
        function = self.module._flash_attn_varlen_forward if problem.lengths else self.module._flash_attn_forward
        out, lse, *_ = function(return_softmax=False, **self.options(problem))
        return out, lse

    def backward(self, problem: Problem, out: Tensor, dout: Tensor, lse: Tensor) -> Gradients:
        function = self.module._flash_attn_varlen_backward if problem.lengths else self.module._flash_attn_backward
        return self.run_backward(function, self.options(problem), problem, out, dout, lse)


class FlashAttention3(Package):
    name = "flash-attn 3"
    module_name = "flash_attn_interface"
    architectures = (9,)
    largest_head = 256

    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self.module._flash_attn_forward(**self.options(problem))
        return out, lse

    def backward(self, problem: Problem, out: Tensor, dout: Tensor, lse: Tensor) -> Gradients:
        options = self.options(problem)
        options["is_causal"] = options.pop("causal")
        return self.run_backward(self.module._flash_attn_backward, options, problem, out, dout, lse)


class FlashAttention4(Package):
    name = "flash-attn 4"
    module_name = "flash_attn.cute.interface"
    architectures = (9, 10, 11)
    largest_head = 128  # beyond that it has only a few special shapes
    no_window = None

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


BEST_FIRST = (FlashAttention4(), FlashAttention3(), FlashAttention2(), TorchFlash())
