"""Comparisons for models of any type, in the 2-norm, since some amplify the rounding of single elements."""

import torch

from tests.shares import sum_shares
from tests.transformers_models.zoo import project


def compare_outputs(result, right, name):
    error = (result - right).norm() / right.norm()
    assert result.shape == right.shape and error < 1e-4, f"{name} are off by {error:.1e}"


def compare_gradients(model, reference):
    """Within `verify`'s tolerance. Small gradients round at the size of the others."""
    sum_shares(model)
    sizes = [x.grad.square().mean().sqrt() for x in reference.parameters() if x.grad is not None]
    typical = torch.stack(sizes).median()
    for (name, result), right in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (result.grad is None) == (right.grad is None), name
        if right.grad is not None and right.numel():
            whole = result.grad.full_tensor() if hasattr(result.grad, "full_tensor") else result.grad
            usual = typical * right.numel() ** 0.5
            if right.grad.norm() < 1e-4 * usual:  # zero but for rounding, as a bias's is where a softmax follows
                assert whole.norm() < 2e-4 * usual, f"the gradient of {name} is not zero"
                continue
            error = (whole - right.grad).norm() / (right.grad.norm() + usual / 30)
            assert error < torch.finfo().eps ** 0.5, f"the gradient of {name} is off by {error:.1e}"
    model.zero_grad()
    reference.zero_grad()


def compare_step(model, reference, **inputs):
    """Logits and every gradient. What a padding token computes is unspecified."""
    length = inputs["input_ids"].shape[1]
    valid = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    logits = [each(**inputs, use_cache=False).logits[:, -length:] for each in (model, reference)]
    compare_outputs(*(x[valid] for x in logits), "the logits")
    sum(project(x, valid) for x in logits).backward()
    compare_gradients(model, reference)


def padding(length, left=0, right=0):
    """For two rows, of which the second is padded."""
    places = torch.arange(length)
    return torch.stack([places >= 0, (places >= left) & (places < length - right)]).long()
