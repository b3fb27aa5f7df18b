"""Runs as index tensors, for moving or naming many runs in one launch."""

import numpy as np
import torch

from cp_kernels.ops.constants import DeviceConstant
from cp_kernels.plan.cache import sized_cache
from cp_kernels.plan.runs import Runs


@sized_cache(256, 32 << 20, lambda constant, runs: constant.host.nbytes + 100 * len(runs))
def indices(runs: Runs) -> DeviceConstant:
    """Every member of the runs, in order, as int64."""
    starts, stops = np.array(runs, dtype=np.int64).reshape(-1, 2).T
    sizes = stops - starts
    members = np.arange(sizes.sum()) + np.repeat(stops - sizes.cumsum(), sizes)
    with torch.inference_mode(False):
        return DeviceConstant(torch.from_numpy(members))
