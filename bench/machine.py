"""The hardware and the versions that a figure was measured with."""

import os
import platform
from contextlib import suppress
from importlib import metadata

import torch

from cp_kernels.profile.active import device_name

_PACKAGES = (
    "cp-kernels",
    "triton",
    "diffusers",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
    "ring-flash-attn",
    "yunchang",
)


def describe(device: torch.device) -> dict[str, str]:
    facts = {"CPU": f"{device_name(torch.device('cpu'))}, {os.cpu_count()} cores, {torch.get_num_threads()} threads"}
    if device.type == "cuda":
        facts["GPU"] = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(device)}"
        facts["CUDA"] = str(torch.version.cuda or torch.version.hip)
        facts["cuDNN"] = str(torch.backends.cudnn.version())
    facts |= {"Python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    if os.environ.get("TRITON_INTERPRET") == "1":
        facts["Triton's interpreter"] = "on, so Triton's times mean nothing"
    return facts
