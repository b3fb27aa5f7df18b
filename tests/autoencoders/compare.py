"""Running an autoencoder's method for a comparison, and counting its work."""

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tests.diffusers_models.compare import gradients_of, loss_of


def outputs_of(model, method, inputs):
    """Return the floating tensors that it gives, by name. Those of a distribution are its attributes."""
    torch.manual_seed(3)
    leaves = tree_leaves(getattr(model, method)(*inputs))
    found = [y for x in leaves for y in ([x] if isinstance(x, torch.Tensor) else getattr(x, "__dict__", {}).values())]
    found = [x for x in found if isinstance(x, torch.Tensor)]
    assert found and all(type(x) is torch.Tensor for x in found)
    return {f"output {index}": x for index, x in enumerate(found) if x.is_floating_point()}


def train_once(model, method, inputs):
    """Return the outputs, and the gradients of the first input and of the parameters."""
    x = inputs[0].clone().requires_grad_()
    model.zero_grad()
    outputs = outputs_of(model, method, (x, *inputs[1:]))
    if any(each.requires_grad for each in outputs.values()):
        loss_of(outputs).backward()
    return outputs | gradients_of(model) | ({} if x.grad is None else {"input": x.grad})


def work_of(function, *args, **kwargs):
    """Return the FLOPs of its convolutions and matrix products."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return counter.get_total_flops()
