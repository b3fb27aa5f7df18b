"""Where a convolutional model splits its images: by rows, at each convolution that gets a whole one.

After an op that had to gather, the next convolution thus splits again.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from cp_kernels.model.state import Parallelism, running
from cp_kernels.patches import Patches
from cp_kernels.sharded_tensor import ShardedTensor, split
from cp_kernels.sharded_tensor.domain import domain_numbered
from cp_kernels.sharded_tensor.steps import is_known_shard, step

_OF_SIGNALS = (nn.Conv1d, nn.ConvTranspose1d)
_OF_IMAGES = (nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d, nn.ConvTranspose3d)


def place_splits(model: nn.Module, parallelism: Parallelism, placed: Patches, parts: Iterable[nn.Module] = ()) -> None:
    """Split the first argument of each convolution, and that of each of the `parts` if it is an image or a video."""
    parallelism.domain.has_images = True
    hooks = {part: _SplitRows(parallelism, -2, least_ndim=4) for part in parts}
    for kinds, dim in ((_OF_SIGNALS, -1), (_OF_IMAGES, -2)):
        hook = _SplitRows(parallelism, dim, least_ndim=2)
        hooks |= {module: hook for module in model.modules() if isinstance(module, kinds)}
    placed.add_hooks(*[module.register_forward_pre_hook(hook) for module, hook in hooks.items()])


def holds_any(module: nn.Module) -> bool:
    return any(isinstance(each, _OF_SIGNALS + _OF_IMAGES) for each in module.modules())


@dataclass(eq=False)
class _SplitRows:
    parallelism: Parallelism
    dim: int
    least_ndim: int

    def __call__(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        call = running(self.parallelism)
        if call is None or not (call.sharded and call.tracked and args) or is_known_shard(args[0]):
            return None
        if not isinstance(args[0], Tensor) or args[0].ndim < self.least_ndim:
            return None
        return _split_rows(args[0], self.dim, call.domain.number), *args[1:]


@step()
def _split_rows(x: Tensor, dim: int, number: int) -> Tensor:
    domain = domain_numbered(number)
    return x if type(x) is ShardedTensor or x.shape[dim] < domain.grid.world else split(x, dim, domain)
