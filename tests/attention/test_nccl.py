"""Our calls of torch.distributed on real NCCL, with as many ranks as there are GPUs, up to four."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from cp_kernels.parallel.transport import GroupTransport
from tests import cases
from tests.ranks import run_ranks

pytestmark = pytest.mark.gpu


def check_group():
    """It holds for a single rank too, which sends to itself."""
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.cuda.set_device(rank)
    name = dist.new_group(backend="nccl").group_name
    for device in (torch.device("cuda", rank), torch.device("cpu")):  # CPU tensors go through the GPU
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


def test_group():
    run_ranks(min(torch.cuda.device_count(), 4), check_group)


def check_a_host_that_runs_ahead():
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.cuda.set_device(rank)
    group = GroupTransport(dist.new_group(backend="nccl").group_name, torch.device("cuda", rank))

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


def test_a_host_that_runs_ahead_reserves_no_more_memory():
    run_ranks(min(torch.cuda.device_count(), 4), check_a_host_that_runs_ahead)


def check_attention():
    world, names = dist.get_world_size(), ("ring", "ulysses")
    torch.cuda.set_device(dist.get_rank())
    for ring in (ring for ring in range(1, world + 1) if world % ring == 0):
        backends = dict.fromkeys(names, "nccl")
        mesh = init_device_mesh("cuda", (ring, world // ring), mesh_dim_names=names, backend_override=backends)
        for case in (*cases.LENGTHS, *cases.HEADS, *cases.POSITIONS, cases.EVERYTHING):
            for schedule in ("ring", "staged"):
                cases.check_case(case.but(device="cuda", block="native", schedule=schedule), mesh)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
def test_attention():
    run_ranks(min(torch.cuda.device_count(), 4), check_attention)
