"""torchtitan: an inner attention that runs the ring on its "cp" axis. Nothing imports this but the user."""

from cp_kernels.integrations.torchtitan.attention import RingAttentionTransform, RingInnerAttention

__all__ = ["RingAttentionTransform", "RingInnerAttention"]
