"""For the comparisons that also run with `grad_reduction="sum"`."""

import cp_kernels
from cp_kernels.model.state import parallelism_of


def sum_shares(model):
    """With any other model it does nothing, so a comparison shows what `backward` left."""
    if any(each and each.active and each.grad_reduction == "sum" for each in map(parallelism_of, model.modules())):
        cp_kernels.reduce_gradients(model)
