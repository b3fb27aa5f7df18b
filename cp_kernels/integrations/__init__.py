"""diffusers, transformers and torch's context parallelism. Only this package knows them."""

from cp_kernels.integrations import diffusers, transformers


def register_hosts() -> None:
    """Offer "cp_triton" to each host library, now or when it is imported."""
    diffusers.register()
    transformers.register()
