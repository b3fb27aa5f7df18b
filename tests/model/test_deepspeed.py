"""Whole gradients under DeepSpeed's ZeRO, over all ranks or over the data dimension alone."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import cp_kernels
from cp_kernels.model.state import parallelism_of
from tests.model.scripts import STEPS, assert_same_updates, loss_of, mixture, small_buckets
from tests.model.test_wrappers import data_parallel_step
from tests.ranks import run_ranks
from tests.traffic import recording
from tests.trainers.runs import as_under_torchrun
from tests.transformers_models.zoo import build

deepspeed = pytest.importorskip("deepspeed")


def _engine(model, stage, mpu=None):
    zero = {"stage": stage, "reduce_bucket_size": 2000, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
    config |= {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    # Its all-reduce through shared memory takes a minute to compile, and needs AVX-512.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]


def _mpu(mesh):
    """Megatron's way of telling DeepSpeed its data-parallel group."""
    dims = {"data": "data", "model": "ring"}
    methods = {"group": mesh.get_group, "rank": mesh.get_local_rank, "world_size": lambda name: mesh[name].size()}
    return SimpleNamespace(
        **{
            f"get_{kind}_parallel_{what}": lambda method=method, name=name: method(name)
            for kind, name in dims.items()
            for what, method in methods.items()
        }
    )


def _zero(spans_all_ranks):
    as_under_torchrun()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring"))
    mpu, start, reference = None if spans_all_ranks else _mpu(mesh), list(build().parameters()), build()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.025)  # the engine averages the micro-batches
    for seed in range(STEPS):
        data_parallel_step([0, 1], reference, optimizer, seed)
        optimizer.zero_grad()
    right = [(new - old).detach() for new, old in zip(reference.parameters(), start, strict=True)]

    for stage in range(4):
        model = cp_kernels.parallelize(build(), mesh=mesh)
        engine = _engine(model, stage, mpu)
        with small_buckets(), recording() as queue:
            for batch in range(2 * STEPS):
                engine.backward(loss_of(engine, 2 * batch + mesh.get_local_rank("data"), 1, 7))
                engine.step()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            assert_same_updates(
                [(new - old).detach() for new, old in zip(model.parameters(), start, strict=True)], right
            )
        ours = [
            x
            for x in queue
            if x.group == parallelism_of(model).grid.ring_group and getattr(x, "kind", "") == "all_reduce"
        ]
        assert not (stage and spans_all_ranks) or sum(x.signature[1][0][1] for x in ours) < 100, "no gradient is sent"

    if spans_all_ranks:
        engine = _engine(cp_kernels.parallelize(mixture(), mesh=mesh), 2)
        with pytest.raises(ValueError, match="reach different parameters"):
            engine.backward(loss_of(engine, 0, 1, 5))
    else:
        model = build()
        model.lm_head.weight.data += dist.get_rank() % 2
        with pytest.raises(ValueError, match="their wrapper keeps copies"):
            loss_of(_engine(cp_kernels.parallelize(model, mesh=mesh), 3, mpu), 0)


@pytest.mark.extended
@pytest.mark.parametrize("spans_all_ranks", [True, False])
def test_every_stage(spans_all_ranks):
    run_ranks(4, _zero, spans_all_ranks)
