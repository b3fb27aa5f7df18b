"""The inner attention, and the transform that puts it in a model's config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from cp_kernels.api.attention import attention
from cp_kernels.api.sharding import Sharding
from cp_kernels.integrations.torchtitan import compat

_CAUSAL = (-1, 0)


@dataclass(frozen=True, eq=False)
class Documents:
    """One batch's attention metadata."""

    cu_seqlens: Tensor  # on the CPU, where calls are planned
    sharding: Sharding | None = None  # None until torchtitan has split the batch


class RingInnerAttention(compat.BalancedAttention):
    """Attention within packed documents, over the tokens as torchtitan has laid them out on its "cp" axis.

    `RingAttentionTransform` puts it in a model, and torchtitan calls its methods.

    Args:
        config: A `RingInnerAttention.Config`.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(compat.BalancedAttention.Config):
        window: tuple[int, int] = _CAUSAL
        """The keys that a query sees before and after it; -1 is no bound."""

        @property
        def is_full_attention(self) -> bool:
            return self.window[0] == -1

        def build_attention_metadata(self, positions: Tensor, **_: Any) -> Documents:
            starts = positions.cpu() == 0
            starts[0] = True
            return Documents(torch.cat([starts, starts.new_ones(1)]).nonzero().flatten())

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.window = config.window

    @staticmethod
    def prepare_cp_metadata(attention_metadata: Documents, *, permutation: Tensor | None) -> Documents:
        group = compat.spmd_mesh_group("cp")
        if group is None:
            raise RuntimeError('RingInnerAttention needs an active mesh with several ranks on its "cp" axis')
        if permutation is None:
            sharding = Sharding.contiguous(int(attention_metadata.cu_seqlens[-1]), group)
        else:
            sharding = Sharding.from_positions(permutation.cpu().view(group.size(), -1), group)
        return replace(attention_metadata, sharding=sharding)

    def forward(  # torchtitan finds the inputs' layouts by these names
        self,
        q_THK: Tensor,
        k_THK: Tensor,
        v_THV: Tensor,
        *,
        attention_metadata: Documents | None,
        scale: float | None = None,
        **kwargs: Any,
    ) -> Tensor:
        for name in ("score_mod", "out_transform"):
            if kwargs.get(name) is not None:
                raise NotImplementedError(f"RingInnerAttention cannot apply {name}; use one of torchtitan's attentions")
        if attention_metadata is None or attention_metadata.sharding is None:
            raise ValueError(
                "RingInnerAttention does not know which tokens this rank holds; pass the batch, with its positions, "
                "through model.preprocess_inputs, and set context_parallel_degree above 1"
            )
        if compat.in_cuda_graph():
            raise RuntimeError("a CUDA graph would replay one batch's documents; set training.disable_cuda_graphs")
        out = attention(
            *(x.to(v_THV.dtype).unsqueeze(0) for x in (q_THK, k_THK, v_THV)),
            sharding=attention_metadata.sharding,
            causal=self.window[1] == 0,
            window=self.window,
            cu_seqlens=attention_metadata.cu_seqlens,
            scale=scale,
        )
        return out.squeeze(0).to(q_THK.dtype)


@dataclass(kw_only=True, slots=True)
class RingAttentionTransform(compat.ContextParallelTransform):
    """Replaces a decoder's FlexAttention, sliding-window and variable-length attentions by `RingInnerAttention`.

    Args:
        inner_attention_map: As for `ContextParallelTransform`, for the model's other kinds, such as linear attention.
    """

    inner_attention_map: Mapping[type, type] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.inner_attention_map = {**self.inner_attention_map, RingInnerAttention: RingInnerAttention}
        compat.ContextParallelTransform.__post_init__(self)

    def transform(self, model: Any) -> Any:
        for layer in [*getattr(model, "layers", ()), *(getattr(model, "mtp_layers", None) or ())]:
            for _, config, parent, name in list(layer.traverse(compat.InnerAttention.Config)):
                if (window := _window_of(config)) is not None:
                    ring = RingInnerAttention.Config(window=window, sharding_config=config.sharding_config)
                    setattr(parent, name, ring)
        return compat.ContextParallelTransform.transform(self, model)


def _window_of(config: Any) -> tuple[int, int] | None:
    """None for any other type, even a subclass, which may attend in another way."""
    if type(config) is compat.FlexInnerAttention.Config:
        return _CAUSAL
    if type(config) is compat.SlidingWindowFlexInnerAttention.Config:
        return config.window_size - 1, 0
    return tuple(config.window_size) if type(config) is compat.VarlenInnerAttention.Config else None
