"""Checking that the ranks were given the same inputs, without sending those."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from cp_kernels.model import compat
from cp_kernels.ops.graphs import is_capturing
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.agreement import refusal, require_agreement
from cp_kernels.peers.checksums import Pending, checksum, sketch
from cp_kernels.peers.differences import CALL
from cp_kernels.peers.state import peers_of

ALONE = "For a call that not all ranks make, use cp_kernels.unsharded(model)"
_SPLIT_ALREADY = (
    "torch's context_parallel, which accelerate's cp_size turns on, has split the inputs already. Leave it off: this "
    "model takes whole inputs and splits them itself"
)
_PROBE = (
    "torch's pipeline stage is inferring shapes from uninitialised tensors. Give every PipelineStage its input_args "
    "and output_args"
)


def named_leaves(value: Any, name: str) -> dict[str, Any]:
    """Return the tensors, numbers and strings at any depth of lists and dicts, by path. The compiler can trace it."""
    if isinstance(value, (Tensor, int, float, str)):
        return {name: value}
    found: dict[str, Any] = {}
    if isinstance(value, Mapping):
        for key, part in value.items():
            found.update(named_leaves(part, f"{name}['{key}']" if name else key))
    elif isinstance(value, (list, tuple)):
        for index, part in enumerate(value):
            found.update(named_leaves(part, f"{name}[{index}]"))
    return found


def local(x: Any) -> Tensor:
    """Return this rank's part of a DTensor, or any other tensor as it is."""
    return x.to_local() if hasattr(x, "device_mesh") else x


def device_of(inputs: Any, model: nn.Module | None = None) -> torch.device:
    """Return the first accelerator among the inputs, or else that of the model's first parameter, or the CPU."""
    for leaf in [*named_leaves(inputs, "").values(), *([] if model is None else islice(model.parameters(), 1))]:
        if isinstance(leaf, Tensor) and leaf.device.type not in ("cpu", "meta"):
            return leaf.device
    return torch.device("cpu")


class Summary:
    """A rank's settings, tensors and numbers, as two digests.

    Integers must be equal. Floats may differ by as much as one rounding to their dtype would. Without
    `reads_gpus`, only the shape and dtype of a tensor on a GPU count.
    """

    @torch.no_grad()
    def __init__(self, inputs: Mapping[str, object], settings: Mapping[str, object], reads_gpus: bool = True) -> None:
        given = named_leaves(inputs, "")
        leaves = dict(sorted(given.items()))  # the ranks may pass keywords in any order
        tensors = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)}
        readable = {
            name: x
            for name, x in tensors.items()
            if not (x.is_meta or hasattr(x, "device_mesh")) and (reads_gpus or not x.is_cuda)
        }
        floats = {name: x for name, x in readable.items() if x.is_floating_point() or x.is_complex()}
        self._sketches = {name: Pending(sketch(x)) for name, x in floats.items()}
        self._checksums = {name: Pending(checksum(x)) for name, x in readable.items() if name not in floats}
        self._known = dict(settings)
        self._known |= {f"the shape and dtype of {name}": (tuple(x.shape), x.dtype) for name, x in tensors.items()}
        self._known |= {name: leaf for name, leaf in leaves.items() if name not in tensors}
        self._tolerances = {
            name: max(torch.finfo(floats[name].dtype).eps / 2, 1e-4) for name in given if name in floats
        }

    @property
    def digests(self) -> tuple[int, int]:
        """Those of the facts and of the sketches. It waits only for work that was queued before the summary."""
        return digest(self._facts()), digest([each.read().tolist() for each in self._sketches.values()])

    def _facts(self) -> dict[str, object]:
        return self._known | {f"the checksum of {name}": int(each.read()) for name, each in self._checksums.items()}

    def require_same(self, grid: Grid, digests: Sequence[Sequence[int]], remedy: str) -> None:
        """Raise on every rank unless all ranks' `digests` stand for the same inputs. The error names one difference."""
        if all(each == digests[0] for each in digests):
            return
        if compat.in_torch_context_parallel():
            remedy = _SPLIT_ALREADY
        probing = compat.is_pipeline_probing()
        if any(each[0] != digests[0][0] for each in digests):
            require_each(grid, self._facts(), _PROBE if probing else remedy)
        if probing:  # a probe's floats decide nothing about what is sent, and its results are thrown away
            return
        sketches = [each.read() for each in self._sketches.values()]
        by_name = dict(zip(self._sketches, _of_all_ranks(grid, sketches), strict=True))
        for name, tolerance in self._tolerances.items():
            if ranks := _apart(by_name[name], tolerance):
                raise refusal(
                    grid, f"the ranks disagree on the values of {name} (ranks {ranks} against rank 0). {remedy}"
                )


def require_same_inputs(grid: Grid, inputs: Mapping[str, object], remedy: str) -> None:
    """Raise on every rank unless all have the same tensors and numbers. This cannot be compiled."""
    if is_capturing():
        return
    summary = Summary(inputs, {})
    summary.require_same(grid, require_agreement(grid, {CALL: "a model's inputs"}, remedy, summary.digests), remedy)


def ranks_apart(grid: Grid, sketches: list[Tensor], tolerance: float) -> list[int]:
    """Return the ranks on which some sketch differs from the first rank's by more than `tolerance` of its norm."""
    return sorted({rank for each in _of_all_ranks(grid, sketches) for rank in _apart(each, tolerance)})


def _of_all_ranks(grid: Grid, sketches: list[Tensor]) -> tuple[Tensor, ...]:
    """Return, for each sketch, all ranks' values as (ranks, sums)."""
    own = torch.stack(sketches)
    gathered = bytearray().join(peers_of(grid).all_gather(own.numpy().tobytes(), "compare their tensors"))
    return torch.frombuffer(gathered, dtype=own.dtype).view(grid.world, *own.shape).unbind(1)


def _apart(sums: Tensor, tolerance: float) -> list[int]:
    return ((sums - sums[0]).abs() > tolerance * sums[0, 0]).any(1).nonzero().flatten().tolist()


def require_each(grid: Grid, facts: Mapping[str, object], remedy: str) -> None:
    """Raise on every rank unless all have the same facts. The message names only the first that differs."""
    counts = require_agreement(grid, {}, remedy, (len(facts), 0))
    missing = max(count for count, _ in counts) - len(facts)
    own = torch.tensor([digest(fact) for fact in facts.items()] + [-1] * missing, device="cpu")
    by_rank = transport.all_gather(own, grid)
    for index in (by_rank != by_rank[0]).any(0).nonzero().flatten().tolist()[:1]:
        require_agreement(grid, dict(list(facts.items())[index : index + 1]), remedy)


def digest(value: object) -> int:
    data = value if isinstance(value, bytes) else repr(value).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())
