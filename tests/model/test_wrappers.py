"""Whole gradients under DDP and FSDP2, over all ranks or over the data dimension alone."""

import gc
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import cp_kernels
from cp_kernels.model.state import parallelized_in
from tests.diffusers_models import compare as diffusion
from tests.diffusers_models.zoo import QWEN, inputs_for
from tests.drift import run_cases
from tests.known import Known
from tests.model.scripts import STEPS, assert_same_updates, loss_of, mixture, small_buckets, updates
from tests.ranks import run_ranks
from tests.traffic import recording
from tests.transformers_models.zoo import build, tokens


def data_parallel_step(groups, model, optimizer, seed):
    """Two micro-batches for each of two data-parallel groups. `groups` are those that this process runs."""
    for part in range(2):
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(part == 1)
        with cp_kernels.no_sync(model) if isinstance(model, DistributedDataParallel) and not part else nullcontext():
            (sum(loss_of(model, 4 * seed + 2 * part + group, 1, 7) for group in groups) / len(groups)).backward()
    optimizer.step()


def shard(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def _with_a_hook(ddp):
    ddp.register_comm_hook(ddp.process_group, allreduce_hook)
    return ddp


def _with_a_late_hook(model):
    loss_of(model, 0).backward()
    model.zero_grad()
    model.set_all_reduce_hook(lambda _: None)
    return model


def _data_dimension(share):
    """`share` is a slice of the wrappers. The first two are DDP and FSDP2 over the data dimension."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring"))
    ddp = partial(DistributedDataParallel, process_group=mesh.get_group("data"), bucket_cap_mb=0.01)
    ring = parallelized_in(cp_kernels.parallelize(build(), mesh=mesh), "")[0][1].grid.ring_group
    step = partial(data_parallel_step, [mesh.get_local_rank("data")])
    right = {make: updates(make(), partial(data_parallel_step, [0, 1])) for make in (build, mixture)}
    for make, wrap, adds_traffic, overlaps in (
        (build, ddp, True, True),
        (mixture, partial(shard, mesh=mesh["data"]), True, True),
        (build, partial(replicate, device_mesh=mesh["data"]), True, False),
        (mixture, lambda model: _with_a_late_hook(shard(model, mesh["data"])), True, True),
        (build, lambda model: _with_a_hook(ddp(model)), True, False),
        (mixture, partial(ddp, find_unused_parameters=True), True, False),
        (build, DistributedDataParallel, False, False),
        (mixture, partial(DistributedDataParallel, find_unused_parameters=True), False, False),
        (mixture, partial(shard, mesh=init_device_mesh("cpu", (4,))), False, False),
    )[share]:
        model = wrap(cp_kernels.parallelize(make(), mesh=mesh))
        with small_buckets():
            assert_same_updates(updates(model, step), right[make])
            with recording() as queue:
                step(model, torch.optim.SGD(model.parameters()), 0)
        ours = [entry for entry in queue if entry.group == ring]
        sums = [at for at, x in enumerate(ours) if getattr(x, "kind", "") == "all_reduce" and x.signature[1][0][1] > 1]
        attentions = [at for at, entry in enumerate(ours) if hasattr(entry, "sends")]
        assert bool(sums) == adds_traffic
        assert not sums or sums[0] > attentions[len(attentions) // 2], "their no_sync holds ours back too"
        assert not sums or (sums[0] < attentions[-1]) == overlaps


def _different_shards():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring"))
    model = build()
    model.lm_head.weight.data += mesh.get_local_rank("ring")
    with pytest.raises(ValueError, match=r"weights differ \(lm_head.weight\), and their wrapper"):
        shard(cp_kernels.parallelize(model, mesh=mesh), mesh["data"])(tokens())
    with pytest.raises(ValueError, match="holds some ranks of this model's ring"):
        shard(cp_kernels.parallelize(build(), ring=4), mesh["data"])(tokens())


def _hsdp():
    """FSDP's communicators carry only its own messages, so nothing of ours waits behind an all-reduce of a shard."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring"))
    model = shard(cp_kernels.parallelize(mixture(), ring=4), mesh)
    with recording() as queue:
        assert_same_updates(updates(model), updates(mixture()))
    theirs = [entry for entry in queue if entry.group in [group.group_name for group in mesh.get_all_groups()]]
    assert {dtype for entry in theirs for dtype, _ in entry.signature[1]} == {"torch.float32"}
    assert sum(entry.kind == "all_reduce" for entry in theirs) == 3 * STEPS


def test_on_data_2_by_ring_2():
    run_cases(4, partial(_data_dimension, slice(2)), _different_shards)


@pytest.mark.extended
def test_other_wrappers_on_data_2_by_ring_2():
    run_cases(4, partial(_data_dimension, slice(2, None)), _hsdp)


def _fsdp_after_enable_parallelism():
    model, twin = diffusion.pair(QWEN, ring=2, num_layers=1)
    for module in (*model.transformer_blocks, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))

    def step(model, optimizer, seed):
        model(**inputs_for(QWEN, seed=seed)).sample.square().mean().backward()
        optimizer.step()

    assert_same_updates(updates(model, step), updates(twin, step))


def _a_call_past_ddp():
    model = cp_kernels.parallelize(build())
    ddp = DistributedDataParallel(model)
    loss_of(ddp, 0).backward()
    model.zero_grad()
    assert_same_updates(updates(model), updates(build()))


def _parallelized_again_under_ddp():
    model = cp_kernels.parallelize(build())
    ddp = DistributedDataParallel(model)
    loss_of(ddp, 0).backward()
    model.zero_grad()
    earlier = parallelized_in(model, "")
    cp_kernels.parallelize(model, ring=2)
    if dist.get_rank():  # the ranks collect their garbage at different times
        del earlier
        gc.collect()
    assert_same_updates(updates(ddp), updates(build()))


class Checkpointed(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        def loss(x):
            return self.model(inputs_embeds=x, labels=labels).loss

        return SimpleNamespace(loss=checkpoint(loss, self.model.model.embed_tokens(input_ids), use_reentrant=True))


def _ddp_of_one_rank():
    """As over a data dimension: DDP writes `.grad`, and averages nothing of ours."""
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "ring"))
    model = Checkpointed(cp_kernels.parallelize(build(), mesh=mesh))
    ddp = DistributedDataParallel(model, process_group=mesh.get_group("data"))
    assert_same_updates(updates(ddp), updates(build()))

    model = cp_kernels.parallelize(build(), mesh=mesh)
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = FullyShardedDataParallel(
            layer, mesh.get_group("data"), device_id=torch.device("cpu")
        )
    as_one = cp_kernels.parallelize(build(), mesh=mesh)
    for wrapped in model, FullyShardedDataParallel(as_one, mesh.get_group("data"), device_id=torch.device("cpu")):
        with pytest.raises(NotImplementedError, match="FSDP1 must span"):
            loss_of(wrapped, 0)
    over_all = FullyShardedDataParallel(
        cp_kernels.parallelize(build(), mesh=mesh), device_id=torch.device("cpu"), use_orig_params=True
    )
    losses = []
    for each in over_all, build():
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        loss_of(each, 0).backward()
        optimizer.step()
        losses.append(loss_of(each, 1).detach())
    torch.testing.assert_close(*losses)


def _experts_under_ddp():
    ddp = DistributedDataParallel(cp_kernels.parallelize(mixture()))
    with pytest.raises(ValueError, match="find_unused_parameters=True"):
        loss_of(ddp, 0, 1, 5).backward()


def _tensor_parallel_over_our_ranks():
    plan = {"model.layers.*.mlp.gate_proj": ColwiseParallel(), "model.layers.*.mlp.up_proj": ColwiseParallel()}
    plan["model.layers.*.mlp.down_proj"] = RowwiseParallel()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    later = cp_kernels.parallelize(build())
    later(tokens())
    for model in (
        cp_kernels.parallelize(parallelize_module(build(), mesh, plan)),
        parallelize_module(later, mesh, plan),
    ):
        with pytest.raises(ValueError, match=r"gate_proj.weight is split by tensor or expert parallelism.*one mesh"):
            model(tokens())


def _fail(*_):
    if dist.get_rank():
        raise ZeroDivisionError


def _one_rank_fails_before_a_wrappers_collective():
    """Each wrapper has a group of its own, since a failure may leave one of its messages in flight."""

    def sharded(model):
        return shard(model, DeviceMesh.from_group(dist.new_group(), "cpu"))

    def replicated(model):
        return DistributedDataParallel(model, process_group=dist.new_group())

    def fail_in_backward(module, args, output):
        output.register_hook(_fail)

    for wrap, path, hook in (
        (sharded, "model.layers.0.mlp", _fail),  # after a layer's attention, and before the next layer's all-gather
        (sharded, "model.layers.1.mlp", fail_in_backward),
        (replicated, "model.embed_tokens", fail_in_backward),  # after the last attention
    ):
        model = cp_kernels.parallelize(build())
        wrapped = wrap(model)
        model.get_submodule(path).register_forward_hook(Known(hook))
        with pytest.raises((ZeroDivisionError, RuntimeError), match=r"^$|rank 1"):
            loss_of(wrapped, 0).backward()

    for wrap in (sharded, replicated):  # rank 1 leaves a backward out, and goes on to the next batch
        wrapped = wrap(cp_kernels.parallelize(build()))
        loss = loss_of(wrapped, 0)
        with pytest.raises(ValueError, match="disagree on"):
            loss_of(wrapped, 1) if dist.get_rank() else loss.backward()
    assert_same_updates(updates(wrapped), updates(build()))


def test_an_error_on_one_rank_frees_those_that_would_wait_in_the_wrapper():
    run_ranks(2, _one_rank_fails_before_a_wrappers_collective, timeout=60, nccl_rules=False)


def test_on_two_ranks():
    run_cases(
        2,
        _fsdp_after_enable_parallelism,
        _a_call_past_ddp,
        _parallelized_again_under_ddp,
        _ddp_of_one_rank,
        _experts_under_ddp,
        _tensor_parallel_over_our_ranks,
    )
