"""Whole gradients over simulated NCCL, where a bucket travels while the stream goes on."""

import os

import pytest
import torch
import torch.distributed as dist

import cp_kernels
from tests.model.scripts import small_buckets
from tests.simulator import TIMELINE, run_on_gpus
from tests.transformers_models.zoo import assert_same_gradients, build, tokens

pytestmark = pytest.mark.extended


def _train(ring, ulysses):
    """On a GPU that is not the current one, with weights that differ."""
    os.environ["CP_KERNELS_OPS"] = "cuda"
    gpu = torch.device("cuda", 3 + dist.get_rank())
    model, reference = (build().to(gpu) for _ in range(2))
    model.lm_head.weight.data += dist.get_rank()
    cp_kernels.parallelize(model, ring=ring, ulysses=ulysses)
    ids = cp_kernels.broadcast(model, tokens(1, 13)).to(gpu)
    with small_buckets(), pytest.warns(UserWarning, match="weights differ"):
        for _ in range(2):
            loss = model(ids, labels=ids).loss
            with TIMELINE.recording() as launches:
                loss.backward()
            reference(ids, labels=ids).loss.backward()
            assert_same_gradients(model, reference)
    kernels = [launch.kernel for launch in launches]
    last_attention = max(index for index, name in enumerate(kernels) if "attention_backward" in name)
    assert kernels[:last_attention].count("nccl::allreduce_") > 4
    assert {launch.stream[0] for launch in TIMELINE.launches} == {gpu.index}


@pytest.mark.parametrize(("ring", "ulysses"), [(2, 1), (2, 2)])
def test_buckets_overlap_the_backward(ring, ulysses):
    run_on_gpus("H100", ring * ulysses, _train, ring, ulysses, set_device=False)
