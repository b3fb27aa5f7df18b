"""Our calls of torch.distributed on real NCCL, with a rank for each GPU, up to four, or four on the only one."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from cp_kernels.diagnostics import shared_gpu
from cp_kernels.parallel.transport import GroupTransport
from tests import cases
from tests.ranks import run_ranks

pytestmark = pytest.mark.gpu
GPUS = torch.cuda.device_count()
SHARED_SECONDS = 2 * shared_gpu.TIMEOUT.total_seconds()


def on_its_gpu(function):
    if dist.get_world_size() > GPUS:
        shared_gpu.pose_as_host(dist.get_rank())
    torch.cuda.set_device(dist.get_rank() % GPUS)
    function()
    torch.cuda.synchronize()


def start_nccl():
    count = torch.ones(1, device="cuda")
    dist.all_reduce(count, group=dist.new_group(backend="nccl"))
    assert count.item() == dist.get_world_size()


@pytest.fixture(scope="module")
def on_several_ranks():
    """NCCL may not start on a shared GPU, which is no fault of ours. Once it has, a failure is one."""
    if GPUS > 1:
        return partial(run_ranks, min(GPUS, 4), on_its_gpu)
    if reason := shared_gpu.why_not():
        pytest.skip(f"ranks cannot share a GPU over NCCL: {reason}")
    try:
        run_ranks(4, on_its_gpu, start_nccl, timeout=shared_gpu.TIMEOUT.total_seconds())
    except AssertionError as error:
        pytest.skip(f"NCCL did not start between ranks that share a GPU: {str(error)[-500:]}")
    return partial(run_ranks, 4, on_its_gpu, timeout=SHARED_SECONDS)


def check_group():
    """It holds for a single rank too, which sends to itself."""
    rank, world = dist.get_rank(), dist.get_world_size()
    name = dist.new_group(backend="nccl").group_name
    for device in (
        torch.device("cuda", torch.cuda.current_device()),
        torch.device("cpu"),
    ):  # CPU tensors go through the GPU
        group = GroupTransport(name, device)
        assert group.wire.type == "cuda"
        of_rank = [torch.arange(world * 4, device=device).bfloat16() + 16 * peer for peer in range(world)]
        own, behind = of_rank[rank], of_rank[rank - 1]

        sent, arrived = [own, own[:0], own > 2], [torch.empty_like(x) for x in (own, own[:0], own > 2)]
        group.exchange([((rank + 1) % world, x) for x in sent], [((rank - 1) % world, x) for x in arrived]).wait()
        assert torch.equal(arrived[0], behind) and torch.equal(arrived[2], behind > 2)

        group.all_to_all(own, [4] * world, arrived[0], [4] * world).wait()
        assert torch.equal(arrived[0], torch.cat([x.chunk(world)[rank] for x in of_rank]))
        assert torch.equal(group.all_gather(own), torch.stack(of_rank))
        assert torch.equal(group.reduce_scatter(own.view(world, 4)), sum(of_rank).chunk(world)[rank])


def check_a_host_that_runs_ahead():
    rank, world = dist.get_rank(), dist.get_world_size()
    group = GroupTransport(dist.new_group(backend="nccl").group_name, torch.device("cuda", rank % GPUS))

    def layer(value):
        sent = torch.full((1 << 22,), value, device="cuda")
        arrived = torch.empty_like(sent)
        group.exchange([((rank + 1) % world, sent)], [((rank - 1) % world, arrived)]).wait()
        return (arrived == value).all()

    assert layer(0.0)
    reserved = torch.cuda.memory_reserved()
    torch.cuda._sleep(10**9)  # the GPU starts no transfer until the host has posted them all
    right = [layer(float(value)) for value in range(16)]
    assert torch.cuda.memory_reserved() == reserved
    assert all(right)


def check_attention():
    world, names = dist.get_world_size(), ("ring", "ulysses")
    chosen = [*cases.LENGTHS, *cases.HEADS, *cases.POSITIONS]
    chosen = chosen[::5] if world > GPUS else chosen  # each message waits for its ranks' turns on a shared GPU
    for ring in (ring for ring in range(1, world + 1) if world % ring == 0):
        backends = dict.fromkeys(names, "nccl")
        mesh = init_device_mesh("cuda", (ring, world // ring), mesh_dim_names=names, backend_override=backends)
        for case in (*chosen, cases.EVERYTHING):
            for schedule in ("ring", "staged"):
                cases.check_case(case.but(device="cuda", block="native", schedule=schedule), mesh)


@pytest.mark.parametrize("check", [check_group, check_a_host_that_runs_ahead])
def test_on_one_rank(check):
    run_ranks(1, on_its_gpu, check)


@pytest.mark.parametrize("check", [check_group, check_a_host_that_runs_ahead, check_attention])
def test_on_several_ranks(check, on_several_ranks):
    on_several_ranks(check)
