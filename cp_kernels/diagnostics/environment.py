"""The versions, the devices and the settings of this process."""

import os
import platform
from collections import Counter
from importlib import metadata

import torch
import torch.distributed as dist

_PACKAGES = ("cp-kernels", "triton", "flash-attn", "flash-attn-3", "flash-attn-4", "diffusers", "transformers")
_SETTINGS = ("CP_KERNELS_", "NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET")


def environment() -> dict[str, str]:
    """Versions and devices."""
    facts = {"python": platform.python_version(), "torch": str(torch.__version__)}
    installed = {
        package.name.replace("_", "-"): package.version for package in metadata.distributions() if package.name
    }
    facts |= {name: installed[name] for name in _PACKAGES if name in installed}
    facts["cpu"] = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores"
    if torch.cuda.is_available():
        gpus = Counter(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
        facts["gpus"] = ", ".join(f"{count} x {name}" for name, count in gpus.items())
        facts["cuda"] = str(torch.version.cuda or torch.version.hip)
        try:
            facts["cudnn"] = str(torch.backends.cudnn.version())
        except RuntimeError as error:  # the library is older than torch's build expects
            facts["cudnn"] = " ".join(str(error).split())
        if dist.is_nccl_available():
            facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts


def settings() -> dict[str, str]:
    """The environment variables that steer the kernels and the network."""
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)}
