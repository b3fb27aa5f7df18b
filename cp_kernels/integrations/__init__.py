"""The libraries that this package serves. Only this package knows them, and importing it imports none."""

from cp_kernels.integrations import diffusers, transformers
from cp_kernels.integrations.deepspeed import DeepSpeed
from cp_kernels.integrations.training import Training
from cp_kernels.model.hosts import HOSTS, Host


class Peft(Host):
    attributes = frozenset({"scaling", "_active_adapter", "_disable_adapters", "merged_adapters"})


def register_hosts() -> None:
    """Tell the model layer of the hosts, and offer them "cp_triton", now or when they are imported."""
    HOSTS[:] = Training(), diffusers.Diffusers(), transformers.Transformers(), Peft(), DeepSpeed()
    diffusers.register()
    transformers.register()
