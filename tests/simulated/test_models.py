"""A parallelized language model on simulated GPUs, beside the stock one."""

import copy
import os

import pytest
import torch

import cp_kernels
from tests.simulator import TIMELINE, run_on_gpus
from tests.transformers_models.compare import compare_step, padding
from tests.transformers_models.zoo import build, packed_positions, tokens

pytestmark = pytest.mark.extended


def _on(device, **inputs):
    return {name: x.to(device) for name, x in inputs.items()}


def _train():
    os.environ["CP_KERNELS_OPS"] = "cuda"
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    reference = build(num_hidden_layers=1).to(gpu)
    model = cp_kernels.parallelize(copy.deepcopy(reference), ring=2)
    for extra in ({}, {"attention_mask": padding(21, left=5)}, {"position_ids": packed_positions([8, 13], [21])}):
        compare_step(model, reference, **_on(gpu, input_ids=tokens(2, 21), **extra))
    assert {launch.stream[0] for launch in TIMELINE.launches} == {gpu.index}
    assert any("efficient_attention_backward" in launch.kernel for launch in TIMELINE.launches)

    torch.backends.cuda.matmul.fp32_precision = "tf32"
    cp_kernels.verify(model, **_on(gpu, input_ids=tokens(2, 21)))

    inputs = _on(gpu, input_ids=tokens(2, 21))
    with torch.no_grad():
        warm = model(**inputs, use_cache=False).logits
        with TIMELINE.capture():
            captured = model(**inputs, use_cache=False).logits
    assert torch.equal(captured, warm)

    os.environ["CP_KERNELS_OPS"], stock = "auto", build(num_hidden_layers=1)  # on the CPU, with NCCL alone
    compare_step(cp_kernels.parallelize(copy.deepcopy(stock), ulysses=2), stock, input_ids=tokens(2, 21))


def test_a_language_model():
    run_on_gpus("H100", 2, _train)
