"""A parallelized language model on simulated GPUs, beside the stock one."""

import copy
import os
from collections import Counter
from unittest import mock

import pytest
import torch

import cp_kernels
from cp_kernels.integrations.transformers.generation import own_keys
from cp_kernels.triton_kernels import decode
from tests.simulator import TIMELINE, run_on_gpus
from tests.transformers_models.compare import compare_outputs, compare_step, padding
from tests.transformers_models.zoo import build, cache_of, packed_positions, tokens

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

    model.lm_head.weight.data.mul_(1 + gpu.index)  # the hosts learn of it when the call ends
    with pytest.raises(ValueError, match=r"weights differed in this call \(lm_head.weight\)"):
        model(**inputs)
    compare_step(model, reference, **inputs)

    os.environ["CP_KERNELS_OPS"], stock = "auto", build(num_hidden_layers=1)  # on the CPU, with NCCL alone
    compare_step(cp_kernels.parallelize(copy.deepcopy(stock), ulysses=2), stock, input_ids=tokens(2, 21))


def test_a_language_model():
    run_on_gpus("H100", 2, _train)


@torch.no_grad()
def _decode():
    os.environ["CP_KERNELS_OPS"] = "cuda"
    reference = build("mistral", num_attention_heads=3, num_key_value_heads=1)
    model = cp_kernels.parallelize(copy.deepcopy(reference.cuda().eval()), ring=2)
    prompt, steps = tokens(1, 21).cuda(), tokens(1, 3, seed=1).cuda().split(1, dim=1)
    outputs = [each(prompt, use_cache=True) for each in (model, reference)]
    for step in steps:
        with TIMELINE.recording() as launches:
            outputs[0] = model(step, **cache_of(outputs[0]))
        outputs[1] = reference(step, **cache_of(outputs[1]))
        compare_outputs(outputs[0].logits, outputs[1].logits, "the logits")
    kernels = Counter(launch.kernel for launch in launches)
    assert kernels["triton::decode_kernel"] == kernels["nccl::_allgather_base_"] == 2

    own_keys._is_proven.cache_clear()
    with mock.patch.object(decode, "launch_decode"), mock.patch.object(own_keys._logger, "warning") as warning:
        logits = [
            each(step, **cache_of(output)).logits for each, output in zip((model, reference), outputs, strict=True)
        ]
    compare_outputs(*logits, "without the kernel")
    assert warning.call_args.args[-1] == "its results are wrong"


def test_decoding():
    run_on_gpus("H100", 2, _decode)
