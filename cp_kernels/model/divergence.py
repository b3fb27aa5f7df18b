"""Finding the first module whose sharded output differs, without knowing how any tensor was split.

Each output is kept as a few random projections. Summed over its rows, they and their squares add up over the ranks
in any order of tokens. Weighted by row, they show a whole tensor's order too.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels import sharded_tensor
from cp_kernels.model import compat
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.patches import Patches

_PROJECTIONS = 8
_SIZES = (1, 1, *[_PROJECTIONS] * 3)  # a sketch: rows, columns, sums, sums of squares, weighted sums

Sketches = dict[tuple[str, int, str], Tensor]  # by (module, which of its calls, which output), in order of finishing


def named_tensors(value: Any, name: str) -> dict[str, Tensor]:
    """The floating tensors in nested outputs. A sharded one is made whole."""
    if isinstance(value, Tensor):
        plain = value.full_tensor() if hasattr(value, "full_tensor") else sharded_tensor.whole(value)
        return {name: plain} if value.is_floating_point() else {}
    if isinstance(value, Mapping):
        parts = {f"{name}.{key}": part for key, part in value.items()}
    else:
        parts = {
            f"{name}[{index}]": part for index, part in enumerate(value if isinstance(value, tuple | list) else ())
        }
    return {path: tensor for label, part in parts.items() for path, tensor in named_tensors(part, label).items()}


@contextmanager
def sketching(model: nn.Module) -> Iterator[Sketches]:
    sketches: Sketches = {}
    calls: Counter[str] = Counter()

    @torch.no_grad()
    def record(name: str, module: nn.Module, args: Any, output: Any) -> None:
        calls[name] += 1
        for path, tensor in named_tensors(output, "").items():
            if tensor.ndim and tensor.numel() and tensor.layout == torch.strided:
                sketches[name, calls[name], path] = _sketch(tensor)

    handles = [module.register_forward_hook(partial(record, name)) for name, module in model.named_modules()]
    try:
        yield sketches
    finally:
        for handle in handles:
            handle.remove()


@contextmanager
def receiving(model: nn.Module, is_known: Callable[[Any], bool]) -> Iterator[dict[str, Tensor]]:
    """Collect a copy of each floating tensor that the user's forward hooks and pre-forward hooks are given."""
    received: dict[str, Tensor] = {}

    def watched(path: str, hook: Any) -> Any:
        return hook if is_known(hook) else _Receiver(hook, path, received)

    with Patches() as patches:
        for path, module in model.named_modules():
            compat.replace_hooks(module, patches, partial(watched, path))
        yield received


class _Receiver:
    def __init__(self, hook: Callable[..., Any], path: str, received: dict[str, Tensor]) -> None:
        self.cp_wrapped, self._received, self._calls = hook, received, 0
        self._name = f"{getattr(hook, '__name__', type(hook).__name__)} on {path or 'the model'}"

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        self._calls += 1
        with torch.no_grad():
            tensors = named_tensors(given, f"call {self._calls} of {self._name}: given")
            self._received |= {name: x.clone() for name, x in tensors.items()}
        return self.cp_wrapped(module, *given)


def first_divergence(sharded: Sketches, whole: Sketches, grid: Grid, tolerance: float) -> str | None:
    """Outputs that are neither whole on every rank nor split among the ranks are passed over."""
    if not whole:
        return None
    absent = torch.zeros(sum(_SIZES), dtype=torch.float64, device="cpu")
    gathered = transport.all_gather(torch.stack([sharded.get(key, absent) for key in whole]), grid)
    for ((name, _, _), right), parts in zip(whole.items(), gathered.unbind(1), strict=True):
        rows, columns, sums, squares, weighted = parts.split(_SIZES, dim=1)
        all_rows, all_columns, right_sums, right_squares, right_weighted = right.split(_SIZES)
        norm = right_squares.mean().sqrt()  # about the tensor's own
        if not norm.isfinite() or (columns[rows > 0] != all_columns).any():
            continue
        if (rows == all_rows).all():
            error, size = _rms(weighted - right_weighted), norm
        elif rows.sum() == all_rows:
            error = _rms(sums.sum(0) - right_sums) + _rms(squares.sum(0).sqrt() - right_squares.sqrt())
            size = norm + _rms(right_sums)
        else:
            continue
        if not error <= tolerance * size:
            return name
    return None


def _sketch(tensor: Tensor) -> Tensor:
    matrix = tensor.reshape(-1, tensor.shape[-1]).float()
    rows, columns = matrix.shape
    generator = torch.Generator().manual_seed(0)
    across, down = (torch.randn(size, _PROJECTIONS, generator=generator, device="cpu") for size in (columns, rows))
    with torch.autocast(matrix.device.type, enabled=False):
        projected = (matrix @ across.to(matrix.device)).cpu().double()
    sizes = projected.new_tensor([rows, columns])
    return torch.cat([sizes, projected.sum(0), projected.square().sum(0), (projected * down).sum(0)])


def _rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()
