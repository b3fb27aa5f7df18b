"""GPUs by name, to plan for one that is not there. The figures are those of the SXM part, where there is one."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory: int  # bytes


GPUS = (
    Gpu("A100", (8, 0), 108, 80 << 30),
    Gpu("L40S", (8, 9), 142, 48 << 30),
    Gpu("RTX 4090", (8, 9), 128, 24 << 30),
    Gpu("H100", (9, 0), 132, 80 << 30),
    Gpu("H200", (9, 0), 132, 140 << 30),
    Gpu("B200", (10, 0), 148, 180 << 30),
    Gpu("RTX 5090", (12, 0), 170, 32 << 30),
    Gpu("RTX PRO 6000", (12, 0), 188, 96 << 30),
)


def gpu_named(text: str) -> Gpu:
    """From a name such as "h100" or "NVIDIA A100-SXM4-40GB", with the memory that it gives. Raises ValueError."""
    patterns = {gpu: gpu.name.removeprefix("RTX ").replace(" ", r"[ _-]*") for gpu in GPUS}
    found = [gpu for gpu in GPUS if re.search(rf"(^|[^a-z0-9]|rtx){patterns[gpu]}(?![a-z0-9])", text, re.IGNORECASE)]
    if len(found) != 1:
        raise ValueError(f"{text!r} must name one of {', '.join(gpu.name for gpu in GPUS)}; take the closest")
    memory = re.search(r"(?<![a-z0-9])([1-9]\d{0,3}) ?GB", text, re.IGNORECASE)
    return found[0]._replace(memory=int(memory[1]) << 30) if memory else found[0]
