"""`cp-kernels check --block NAME`: how far one kernel's results are from the exact ones, on one device."""

from collections.abc import Iterator
from typing import Any

import torch

from cp_kernels.api.attention import attention
from cp_kernels.api.mask import Mask
from cp_kernels.blocks import registry
from cp_kernels.diagnostics import problem, progress
from cp_kernels.diagnostics.check import PASSED, Result
from cp_kernels.diagnostics.reference import error_ratios, reference_results
from cp_kernels.diagnostics.timing import FAILED
from cp_kernels.profile.records import Shape

INEXACT = "inexact"
TOLERANCE = 0.2  # of an inexact kernel's relative errors. Rounding q, k and v to fp8 alone gives about 0.05
_TOKENS = {"cuda": 1031, "cpu": 149}


def measure_block(name: str, device: torch.device) -> Iterator[Result]:
    """A result for each head size and mask. With a prefix, most rows merge two blocks, which a wrong lse spoils."""
    tokens = _TOKENS.get(device.type, _TOKENS["cpu"])
    prefix = Mask.causal() | Mask.rectangles([(0, tokens // 3, 0, tokens // 3)])
    for head_dim in (64, 128):
        shape = Shape(tokens, 2, 4, 2, head_dim, problem.half_dtype(device))
        try:
            registry.choose(name, registry.request_of(shape, device))
        except ValueError as error:  # it was asked for, so this is a failure
            yield Result("block", name, "one device", FAILED, str(error))
            return
        for case, mask in (("no mask", None), ("causal", Mask.causal()), ("a prefix", prefix)):
            progress.tell(f"block={name}, heads of {head_dim}: {case}")
            try:
                status, detail = _measure(name, shape, mask, device)
            except Exception as error:
                status, detail = FAILED, f"{type(error).__name__}: {error}"
            yield Result("block", name, "one device", status, f"{shape.dtype}, heads of {head_dim}, {case}: {detail}")


def _measure(name: str, shape: Shape, mask: Mask | None, device: torch.device) -> tuple[str, str]:
    query, key, value, dout = inputs = problem.random_inputs(shape, device)
    leaves = [x.detach().requires_grad_() for x in (query, key, value)]
    out, lse = attention(leaves[0], leaves[1], leaves[2], mask=mask, block=name, return_lse=True)
    gradients = torch.autograd.grad(out, leaves, dout)
    results = dict(zip(("out", "lse", "dq", "dk", "dv"), (out.detach(), lse, *gradients), strict=True))

    options: dict[str, Any] = {"visible": None if mask is None else mask.dense(shape.tokens, shape.tokens)}
    exact = reference_results(query, key, value, dout, torch.float64, **options)
    errors = {part: ((x - exact[part]).norm() / exact[part].norm()).item() for part, x in results.items()}
    errors["lse"] = (lse - exact["lse"]).square().mean().sqrt().item()  # the relative error of the softmax's sums
    detail = "relative errors " + ", ".join(f"{part} {error:.1e}" for part, error in errors.items())
    if problem.first_fault(error_ratios(results, *inputs, **options)) is None:
        return PASSED, detail
    if all(error <= TOLERANCE for error in errors.values()):
        return INEXACT, detail
    return FAILED, f"{detail}; more than {TOLERANCE} is a fault, not rounding"
