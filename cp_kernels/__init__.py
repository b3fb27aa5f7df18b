"""Exact attention over a sequence that is split across devices. Importing it registers the backend "cp_triton"."""

from cp_kernels import integrations as _integrations
from cp_kernels.api.attention import attention
from cp_kernels.api.mask import Mask
from cp_kernels.api.merge import merge
from cp_kernels.api.register import register_block
from cp_kernels.api.sharding import Sharding
from cp_kernels.integrations.backend import set_attention_backend
from cp_kernels.integrations.transformers.head.log_probs import log_probs
from cp_kernels.integrations.transformers.head.map_logits import map_logits
from cp_kernels.model.broadcast import broadcast
from cp_kernels.model.gradients import no_sync, reduce_gradients
from cp_kernels.model.parallelize import parallelize, unparallelize, unsharded
from cp_kernels.model.verify import verify

__version__ = "0.3.0"

__all__ = [
    "Mask",
    "Sharding",
    "attention",
    "broadcast",
    "log_probs",
    "map_logits",
    "merge",
    "no_sync",
    "parallelize",
    "reduce_gradients",
    "register_block",
    "set_attention_backend",
    "unparallelize",
    "unsharded",
    "verify",
]

_integrations.register_hosts()
