"""Checking that the ranks were given the same inputs, without sending those."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cp_kernels.integrations import compat
from cp_kernels.integrations.checksums import checksum, sketch, to_host
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.agreement import require_agreement

ALONE = "For a call that not all ranks make, use cp_kernels.unsharded(model)"
_PROBE = (
    "torch's pipeline stage is inferring shapes from uninitialised tensors. Give every PipelineStage its input_args "
    "and output_args"
)


def named_leaves(value: Any, name: str) -> dict[str, Any]:
    """The tensors and numbers at any depth of lists and dicts. The compiler can trace this."""
    if isinstance(value, (Tensor, int, float)):
        return {name: value}
    found: dict[str, Any] = {}
    if isinstance(value, Mapping):
        for key, part in value.items():
            found.update(named_leaves(part, f"{name}['{key}']" if name else key))
    elif isinstance(value, (list, tuple)):
        for index, part in enumerate(value):
            found.update(named_leaves(part, f"{name}[{index}]"))
    return found


@torch.no_grad()
def require_same_inputs(
    grid: Grid, inputs: Mapping[str, object], remedy: str, settings: Mapping[str, object] | None = None
) -> int:
    """Raise on every rank unless all have the same settings, tensors and numbers. The error names one difference.

    Integers must be equal. Floats may differ by rounding, as when each rank ran the same text encoder.
    Equal inputs cost one comparison on the host, and one wait for their device. This cannot be compiled.

    Returns:
        A digest of the first rank's inputs.
    """
    if grid.world == 1:
        return 0
    given = named_leaves(inputs, "")
    leaves = dict(sorted(given.items()))  # the ranks may pass keywords in any order
    tensors = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)}
    readable = {name: x for name, x in tensors.items() if not x.is_meta and not hasattr(x, "device_mesh")}
    floats = {name: x for name, x in readable.items() if x.is_floating_point() or x.is_complex()}
    summaries = [sketch(x) if name in floats else checksum(x) for name, x in readable.items()]
    values = dict(zip(readable, to_host(summaries), strict=True))

    facts = dict(settings or {})
    facts |= {f"the shape and dtype of {name}": (tuple(x.shape), x.dtype) for name, x in tensors.items()}
    facts |= {name: leaf for name, leaf in leaves.items() if name not in tensors}
    facts |= {f"the checksum of {name}": int(values[name]) for name in readable if name not in floats}
    sketches = [values[name].tolist() for name in floats]
    digests = require_agreement(grid, {"call": "a model's forward"}, remedy, (digest(facts), digest(sketches)))
    probing = any(each != digests[0] for each in digests) and compat.is_pipeline_probing()
    if any(each[0] != digests[0][0] for each in digests):
        require_each(grid, facts, _PROBE if probing else remedy)
    # A probe's floats decide nothing about what is sent, and its results are thrown away.
    if any(each[1] != digests[0][1] for each in digests) and not probing:
        by_rank = transport.all_gather(torch.stack([values[name] for name in floats]), grid)
        for name in filter(floats.__contains__, given):
            sums = by_rank[:, list(floats).index(name)]
            tolerance = max(2 * torch.finfo(floats[name].dtype).eps, 1e-4) * sums[0, 0]
            if ranks := ((sums - sums[0]).abs() > tolerance).any(1).nonzero().flatten().tolist():
                raise ValueError(f"the ranks disagree on the values of {name} (ranks {ranks} against rank 0). {remedy}")
    return digest(digests[0])


def require_each(grid: Grid, facts: Mapping[str, object], remedy: str) -> None:
    """`require_agreement` on the first fact that differs, which keeps the message short."""
    counts = require_agreement(grid, {}, remedy, (len(facts), 0))
    missing = max(count for count, _ in counts) - len(facts)
    own = torch.tensor([digest(fact) for fact in facts.items()] + [-1] * missing, device="cpu")
    by_rank = transport.all_gather(own, grid)
    for index in (by_rank != by_rank[0]).any(0).nonzero().flatten().tolist()[:1]:
        require_agreement(grid, dict(list(facts.items())[index : index + 1]), remedy)


def digest(value: object) -> int:
    data = value if isinstance(value, bytes) else repr(value).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())
