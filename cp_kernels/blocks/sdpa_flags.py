"""torch's switches for its attention backends, which `sdpa_kernel` and `enable_cudnn_sdp` and its siblings set."""

from torch.backends.cuda import cudnn_sdp_enabled, flash_sdp_enabled, mem_efficient_sdp_enabled

from cp_kernels.blocks import cudnn, cudnn_varlen
from cp_kernels.blocks.aten import cpu_flash, efficient
from cp_kernels.blocks.contract import Kernel, KernelRequest
from cp_kernels.blocks.flash import kernel as flash

# In the order of `read`. Triton is no backend of torch's, and plain torch stays on so that `auto` never refuses.
_SWITCHES: tuple[tuple[str, tuple[Kernel, ...]], ...] = (
    ("enable_cudnn_sdp", (cudnn.KERNEL, cudnn_varlen.KERNEL)),
    ("enable_flash_sdp", (*flash.KERNELS, cpu_flash.KERNEL)),
    ("enable_mem_efficient_sdp", (efficient.KERNEL,)),
)


def read() -> tuple[bool, bool, bool]:
    return cudnn_sdp_enabled(), flash_sdp_enabled(), mem_efficient_sdp_enabled()


def why_switched_off(kernel: Kernel, request: KernelRequest) -> str | None:
    for enabled, (switch, kernels) in zip(request.sdpa_flags, _SWITCHES, strict=True):
        if not enabled and kernel in kernels:
            return f"sdpa_kernel or torch.backends.cuda.{switch}(False) has switched it off"
    return None
