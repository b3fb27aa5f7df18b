"""The libraries that this package serves. Only this package knows them, and importing it imports none."""

from torch import nn

from cp_kernels.integrations import diffusers, transformers
from cp_kernels.integrations.deepspeed import DeepSpeed
from cp_kernels.integrations.training import Training
from cp_kernels.model.hosts import HOSTS, Host
from cp_kernels.model.known import is_known_code

_KNOWN_OF_PEFT = (
    *(f"peft.tuners.lora.{name}" for name in ("layer", "dora", "bnb")),
    "peft.tuners._buffer_dict",
    "peft.utils.other",
)


class Peft(Host):
    attributes = frozenset({"scaling", "_active_adapter", "_disable_adapters", "merged_adapters"})

    def knows(self, module: nn.Module) -> bool | None:
        """Of PEFT's layers, LoRA's and DoRA's are known. Others, such as aLoRA's, may read positions."""
        home = type(module).__module__
        if not home.startswith("peft."):
            return None
        variants = (type(variant).__name__ for variant in getattr(module, "lora_variant", {}).values())
        is_stock = is_known_code(type(module).forward, "peft") and all(name.startswith("Dora") for name in variants)
        return is_stock and home in _KNOWN_OF_PEFT


def register_hosts() -> None:
    """Tell the model layer of the hosts, and offer them "cp_triton", now or when they are imported."""
    HOSTS[:] = Training(), diffusers.Diffusers(), transformers.Transformers(), Peft(), DeepSpeed()
    diffusers.register()
    transformers.register()
