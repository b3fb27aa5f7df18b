"""`verify`: a parallelized model against its unsharded self."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cp_kernels.compat import tree_map_only
from cp_kernels.model import fsdp
from cp_kernels.model.adapter import follow
from cp_kernels.model.buckets import Buckets
from cp_kernels.model.divergence import Sketches, first_divergence, named_tensors, receiving, sketching
from cp_kernels.model.inputs import require_same_inputs
from cp_kernels.model.parallelize import unsharded
from cp_kernels.model.reduction import reduction_factor
from cp_kernels.model.state import Parallelism, parallelized_in
from cp_kernels.model.weights import Record, describe_weights, differing_weights
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.patches import Patches

_SHOWN = 5  # of the outputs, and of the gradients


@dataclass(frozen=True)
class Report:
    """What `verify` found. Errors are relative, in the 2-norm, and the worst over the ranks.

    Attributes:
        outputs: Each output's error. A wrong shape or a NaN counts as infinite.
        gradients: The same for the trainable parameters, and the inputs that require a gradient.
        tolerance: The square root of the epsilon of the coarsest dtype in use.
        first_divergence: A name from `named_modules`, or None if all is well.
        differing_weights: Those that are not the same on all ranks.
        gathers: The ops in repeated blocks that needed the full sequence, with their source lines.
        hooks: The error of each tensor that one of the user's forward or pre-forward hooks was given.
    """

    outputs: dict[str, float]
    gradients: dict[str, float]
    tolerance: float
    first_divergence: str | None
    differing_weights: tuple[str, ...] = ()
    gathers: tuple[str, ...] = ()
    hooks: dict[str, float] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether every error is within the tolerance."""
        return all(
            error <= self.tolerance
            for errors in (self.outputs, self.gradients, self.hooks)
            for error in errors.values()
        )

    def __str__(self) -> str:
        lines = [f"sharded against unsharded: {'ok' if self.ok else 'FAILED'} (tolerance {self.tolerance:.1e})"]
        if self.differing_weights:
            lines.append(
                f"the ranks' weights differ ({describe_weights(list(self.differing_weights))}): seed the ranks alike "
                "before building the model, and load and change them on all"
            )
        if self.first_divergence is not None:
            lines.append(f"first module that diverges: {self.first_divergence or 'the model itself'}")
        for kind, errors in (
            ("outputs", self.outputs),
            ("gradients", self.gradients),
            *[("hooks", self.hooks)] * bool(self.hooks),
        ):
            failed = sum(error > self.tolerance for error in errors.values())
            lines.append(f"{kind}: {len(errors)} compared, {failed} beyond the tolerance")
            worst = sorted(errors, key=errors.__getitem__, reverse=True)[:_SHOWN]
            lines += [f"  {errors[name]:8.1e}  {name}" for name in worst]
        if self.gathers:
            lines += ["gathers inside repeated blocks (exact, but slow):", *(f"  {place}" for place in self.gathers)]
        return "\n".join(lines)


def verify(model: nn.Module, /, **inputs: Any) -> Report:
    """Run `model(**inputs)` sharded and as it was before `parallelize`, forward and backward. Every rank calls this.

    The reference has the model's own attention, hooks and adapters. The inputs must be short enough for one device.
    Both runs are in eval mode, and under `torch.no_grad()` no gradients are compared. The model's mode, weights and
    gradients and the random state are left as they were.

    Args:
        model: A parallelized model, or a wrapper around one.
        inputs: The model's full inputs, the same on every rank.

    Returns:
        The errors, and the first module that diverges. Print it for a summary.

    Raises:
        ValueError: The model is not parallelized, the ranks' inputs differ, or gradients are on under FSDP.
    """
    models = dict(parallelized_in(model, "verify"))
    parallelism, *others = models.values()
    if not all(each.active and each.connect() and each.grid.is_same_mesh(parallelism.grid) for each in models.values()):
        raise ValueError("verify needs models on one mesh, outside cp_kernels.unsharded; verify them one at a time")
    if fsdp.groups_of(model.modules()) and torch.is_grad_enabled():
        raise ValueError(
            "verify cannot read gradients under FSDP; call it before fully_shard, or under torch.no_grad()"
        )
    model, grid = model.module if isinstance(model, DistributedDataParallel) else model, parallelism.grid
    require_same_inputs(grid, inputs, "verify needs the same inputs on every rank")
    inputs = dict(() if others else parallelism.adapter.verified_with(model)) | inputs

    sources = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    inputs = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), inputs)
    sources |= {name: x for name, x in named_tensors(inputs, "input").items() if x.requires_grad}
    for owner, each in models.items():
        follow(each, owner)
    weights = tuple(name for each in models.values() for name in differing_weights(each))
    earlier_gathers = _gathers(models)
    with _evaluating(model), _keeping_state(models):
        run = _forward(model, inputs, parallelism)
        gradients = _backward(run.outputs, sources)
        with _as_stock(model, models):
            right = _forward(model, inputs, parallelism)
            # The sharded run may leave out an output, as a fused head does the logits.
            right_outputs = {name: right.outputs[name] for name in run.outputs if name in right.outputs}
            tripled = _backward(right_outputs, sources, factor=3.0)
            right_gradients = _backward(right_outputs, sources)
    if not right_outputs:
        raise ValueError(f"verify found no floating tensor in the output of {type(model).__name__}")
    shared = {parameter for owner in models for parameter in owner.parameters()}
    if grid.world > 1:  # a mean leaves a whole gradient as it is, and a hook may have used any parameter on shards
        buckets, is_mean = (
            Buckets(grid, reduction_factor(parallelism), widens=True),
            parallelism.grad_reduction == "mean",
        )
        buckets.send([gradient for name, gradient in gradients.items() if is_mean or sources[name] in shared])
        buckets.wait()

    precision = _precision([*shared, *right_outputs.values()])
    tolerance = math.sqrt(precision)  # half the digits: rounding stays far below that, and a fault far above
    # A gradient that is zero in exact arithmetic is all rounding: of its neighbours' size, as a key bias's is, or of a
    # long sum's, as a bias's is before a norm. The reference shows the second, when it is run at another scale.
    typical = _typical(right_gradients)
    floors = {
        name: max(4 * tolerance * typical, min(8 * _rms(tripled[name] / 3 - right) / tolerance, typical / 4))
        for name, right in right_gradients.items()
    }
    report = Report(
        outputs=_errors(run.outputs, right_outputs, {}, grid),
        gradients=_errors(gradients, right_gradients, floors, grid),
        tolerance=tolerance,
        first_divergence=None,
        differing_weights=weights,
        gathers=tuple(_gathers(models) - earlier_gathers),
        hooks=_errors(run.received, {name: x for name, x in right.received.items() if name in run.received}, {}, grid),
    )
    if report.ok:
        return report
    culprit = first_divergence(run.sketches, right.sketches, grid, tolerance)
    if culprit is None:  # the forward agrees, so blame the module that the backward reaches first
        wrong = [name for name, error in report.gradients.items() if error > tolerance and sources[name] in shared]
        culprit = wrong[-1].rpartition(".")[0] if wrong else ""
    return replace(report, first_divergence=culprit)


class _Run(NamedTuple):
    outputs: dict[str, Tensor]
    received: dict[str, Tensor]  # by the user's hooks
    sketches: Sketches


def _gathers(models: dict[nn.Module, Parallelism]) -> Counter[str]:
    return sum((parallelism.gathers for parallelism in models.values()), Counter())


@contextmanager
def _as_stock(model: nn.Module, models: dict[nn.Module, Parallelism]) -> Iterator[None]:
    with unsharded(model), Patches() as patches:
        for owner, parallelism in models.items():
            parallelism.adapter.as_stock(owner, patches)
        yield


@contextmanager
def _keeping_state(models: dict[nn.Module, Parallelism]) -> Iterator[None]:
    """A first call would replace weights that differ, and a backward would refuse some ranks' experts."""
    with Patches() as patches:
        for parallelism in models.values():
            patches.set(parallelism.transient, "weights", Record(parallelism))
            patches.set(parallelism.transient, "keeps_shares", True)
        yield


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _forward(model: nn.Module, inputs: dict[str, Any], parallelism: Parallelism) -> _Run:
    gpus, padding = {x.device for x in model.parameters() if x.is_cuda}, inputs.get("attention_mask")

    def without_padding(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """What a token computes that sees no key depends on the kernel."""
        if not isinstance(padding, Tensor) or padding.ndim != 2 or padding.is_floating_point():
            return tensors
        by_token = (name for name, x in tensors.items() if x.ndim == 3 and x.shape[:2] == padding.shape)
        return tensors | {name: tensors[name].masked_fill(padding[..., None] == 0, 0) for name in by_token}

    with (
        torch.random.fork_rng(devices=gpus),
        receiving(model, parallelism.adapter.is_known_hook) as received,
        sketching(model) as sketches,
    ):
        return _Run(without_padding(named_tensors(model(**inputs), "output")), without_padding(received), sketches)


def _backward(outputs: dict[str, Tensor], sources: dict[str, Tensor], factor: float = 1.0) -> dict[str, Tensor]:
    """From `factor` times random upstream gradients, the same on every rank. With a factor, the graph is kept."""
    roots = [output for output in outputs.values() if output.requires_grad]
    if not roots or not sources:
        return {}
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(root.shape, generator=generator, device="cpu").to(root) * factor for root in roots]
    gradients = torch.autograd.grad(
        roots, list(sources.values()), upstream, retain_graph=factor != 1, materialize_grads=True
    )
    return {
        name: whole.to_dense().clone()  # two parameters may share one tensor, and these are reduced in place
        for source, gradient in zip(sources, gradients, strict=True)
        for name, whole in named_tensors(gradient, source).items()
    }


def _precision(tensors: list[Tensor]) -> float:
    """The epsilon of the coarsest arithmetic in use."""
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point() and tensor.element_size() > 1}
    for device_type in {tensor.device.type for tensor in tensors} - {"meta"}:
        if torch.is_autocast_enabled(device_type):
            dtypes.add(torch.get_autocast_dtype(device_type))
        if device_type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtypes.add(torch.float16)  # TF32 has its mantissa
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def _typical(tensors: dict[str, Tensor]) -> float:
    sizes = sorted(_rms(tensor) for tensor in tensors.values() if tensor.any())
    return sizes[len(sizes) // 2] if sizes else 0.0


def _errors(
    results: dict[str, Tensor], rights: dict[str, Tensor], floors: dict[str, float], grid: Grid
) -> dict[str, float]:
    errors = [_error(results.get(name), right, floors.get(name, 0.0)) for name, right in rights.items()]
    worst = (
        transport.all_gather(torch.tensor(errors, dtype=torch.float64, device="cpu"), grid).amax(0) if errors else None
    )
    return {} if worst is None else dict(zip(rights, worst.tolist(), strict=True))


def _error(result: Tensor | None, right: Tensor, floor: float) -> float:
    if result is None or result.shape != right.shape:
        return math.inf
    distance = _norm((result.float() - right).where(result != right, 0))  # -inf is right where -inf is due
    size = _norm(right.nan_to_num(posinf=0.0, neginf=0.0)) + floor * math.sqrt(right.numel())
    return 0.0 if distance == 0 else distance / size if size and math.isfinite(distance) else math.inf


def _rms(tensor: Tensor) -> float:
    return _norm(tensor) / math.sqrt(max(tensor.numel(), 1))


def _norm(tensor: Tensor) -> float:
    return tensor.detach().float().norm().item()
