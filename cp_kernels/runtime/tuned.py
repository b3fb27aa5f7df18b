"""The schedule that a profile measured, for the calls that are like the measured one."""

import torch

from cp_kernels.plan.choice import Workload
from cp_kernels.plan.mask import UNBOUNDED
from cp_kernels.profile.records import Profile
from cp_kernels.runtime.spec import Spec, decode_mask

# Times the measured length. "staged" has no memory budget, so a much longer call might not fit.
_SHORTEST, _LONGEST = 0.5, 1.125


def with_tuned_schedule(spec: Spec, work: Workload, profile: Profile | None) -> Spec:
    """It reads only facts that all ranks share, and that a backward shares with its forward."""
    if profile is None or spec.options.schedule != "auto":
        return spec
    (query, _, value, _, _, bias), shape, grid = spec.inputs, profile.shape, spec.placement.grid
    mask = decode_mask(*spec.mask.key())
    left, right = mask.reach
    is_as_measured = (
        (query.shape[0], *query.shape[2:]) == (shape.batch, shape.heads, shape.head_dim)
        and value.shape[2:] == (shape.kv_heads, shape.head_dim)
        and value.dtype == getattr(torch, shape.dtype)
        and all(_SHORTEST <= tokens * work.ring / shape.tokens <= _LONGEST for tokens in (work.queries, work.keys))
        and (right < UNBOUNDED, left < UNBOUNDED) == (shape.causal, shape.window is not None)
        and mask.has_many_blocks == shape.has_many_documents
        and bias is None
        and spec.training == shape.training
    )
    schedule = profile.schedule(grid.ring, grid.ulysses) if is_as_measured else "auto"
    return spec._replace(options=spec.options._replace(schedule=schedule))
