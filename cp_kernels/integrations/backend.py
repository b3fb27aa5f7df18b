"""The process-wide choice of backend."""

from cp_kernels.integrations import diffusers
from cp_kernels.model.state import BACKEND


def set_attention_backend(name: str) -> None:
    """Send torch's context parallelism and diffusers' default backend through "cp_triton", or back to "native".

    Args:
        name: "cp_triton" or "native". It holds for the whole process.

    Raises:
        ValueError: The name is another.
        RuntimeError: The backend would go back to "native" inside `context_parallel()`, or a private API of torch that
            it needs has moved.
    """
    if name not in (BACKEND, "native"):
        raise ValueError(f'the attention backend is {name!r}; it must be "{BACKEND}" or "native"')
    from cp_kernels.integrations import torch_api  # imports DTensor, which is slow

    if name == BACKEND:
        torch_api.install()
    else:
        torch_api.uninstall()
    diffusers.set_default_backend(name)
