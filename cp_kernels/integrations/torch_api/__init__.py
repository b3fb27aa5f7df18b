"""torch's own context parallelism: `context_parallel()` and `_ContextParallel` shard, and this package attends."""

from cp_kernels.integrations.torch_api.patches import install, uninstall

__all__ = ["install", "uninstall"]
