"""The private ops that the vendors' adapters call. A kernel that lacks one declines, so `auto` takes the next."""

import torch

from cp_kernels.private_api import PrivateApi

_INSTEAD = 'use block="auto"'
_SHOULD_USE_CUDNN = "torch.nn.attention.varlen:_should_use_cudnn"


def _aten(kernel: str, *ops: str) -> PrivateApi:
    return PrivateApi("torch", f"the {kernel} block kernel", tuple(f"torch:ops.aten.{op}" for op in ops), _INSTEAD)


CPU_FLASH = PrivateApi(
    "torch",
    "the CPU flash block kernel",
    (
        "torch:_scaled_dot_product_flash_attention_for_cpu",
        "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    ),
    _INSTEAD,
)
CUDNN = _aten("cuDNN", "_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward")
CUDNN_VARLEN = PrivateApi(
    "torch",
    "cuDNN's variable-length block kernel",
    (
        "torch:ops.aten._cudnn_attention_forward",
        "torch:ops.aten._cudnn_attention_backward",
        *([_SHOULD_USE_CUDNN] if torch.__version__ >= "2.15.0.dev0" else []),
    ),
    _INSTEAD,
)
EFFICIENT = _aten(
    "efficient",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_efficient_attention_backward",
    "_efficient_attention_forward",
    "_efficient_attention_backward",
)
TORCH_FLASH = _aten("flash", "_flash_attention_forward", "_flash_attention_backward")
FLASH_ATTN = PrivateApi("flash_attn", "the flash block kernel", instead=_INSTEAD)  # each package names its functions


def torch_enables_cudnn_varlen(device: torch.device) -> bool:
    """Whether torch's own `varlen_attn` would consider cuDNN on this GPU."""
    return bool(CUDNN_VARLEN.lookup(_SHOULD_USE_CUDNN)(device.index))
