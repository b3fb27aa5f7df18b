"""The transport and the meshes on NCCL: which GPU carries what, and how long buffers live."""

import gc
import os
from datetime import timedelta
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cp_kernels
from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.communicators import build_mesh
from tests import cases
from tests.attention.test_nccl import check_group
from tests.choices import Choice
from tests.marks import extended
from tests.simulator import TIMELINE, run_on_gpus

CASE = cases.Case(device="cuda", dtype=torch.bfloat16, block="cudnn", ops="cuda")


def new_mesh(ring):
    """On groups that have carried nothing yet."""
    groups = {"ring": ring, "ulysses": dist.get_world_size() // ring}
    overrides = dict.fromkeys(groups, "nccl")
    return dist.init_device_mesh(
        "cuda", tuple(groups.values()), mesh_dim_names=tuple(groups), backend_override=overrides
    )


def _check_the_transport():
    check_group()
    mesh = build_mesh(2, 1)
    options = mesh.get_group("ring")._get_backend(torch.device("cuda")).options
    assert options.is_high_priority_stream and options._timeout == timedelta(minutes=10)
    cases.check_case(CASE, mesh)
    assert TIMELINE.recorded_bytes == 0
    with mock.patch("torch.cuda.get_allocator_backend", return_value="cudaMallocAsync"):
        cases.check_case(CASE, mesh)
    assert TIMELINE.recorded_bytes > 0


def test_the_transport_keeps_its_buffers_from_record_stream():
    run_on_gpus("H100", 2, _check_the_transport)


def _interrupt_passes():
    """The interrupt comes in a kernel, while the next stage's or the next group's tensors are on their way."""
    for ring, direction in product((2, 1), ("forward", "backward")):
        interrupt = mock.patch(f"cp_kernels.blocks.cudnn.KERNEL.run_{direction}", side_effect=KeyboardInterrupt)
        with Choice(ulysses_groups=2).forced(), interrupt, pytest.raises(KeyboardInterrupt):
            cases.run_case(CASE, build_mesh(ring, 2 // ring))
        gc.collect()
        TIMELINE.check()


def test_an_interrupted_pass_frees_no_buffer_that_nccl_still_writes():
    run_on_gpus("H100", 2, _interrupt_passes)


def _attend_without_set_device(checks):
    os.environ["CP_KERNELS_CHECK"] = checks
    gpu = torch.device("cuda", 2 + dist.get_rank())
    torch.zeros(1, device=gpu)  # as moving a model there does. GPU 0 stays current.
    case = CASE.but(device=gpu, block="auto", ops="triton", heads=2, batch=1)
    for first in (case, case.but(layout="asked")):
        cases.check_case(first, mesh := new_mesh(2))
        assert transport.all_gather(torch.tensor(gpu.index), Grid.of(mesh)).tolist() == [2, 3]

    mesh, x = new_mesh(1), torch.ones(1, 2, 2, 8, device=gpu)
    cp_kernels.attention(x, x, x, sharding=cp_kernels.Sharding.contiguous(4, mesh), dropout=0.5, block="native")

    grid = Grid.of(new_mesh(2))
    transport.use_gpu(grid, gpu)
    assert transport.all_gather(torch.tensor(gpu.index), grid).tolist() == [2, 3]
    assert {launch.stream[0] for launch in TIMELINE.launches} == {gpu.index}


@pytest.mark.parametrize("checks", ["0", *extended("1")])
def test_everything_travels_through_the_gpu_of_the_tensors(checks):
    run_on_gpus("H100", 2, _attend_without_set_device, checks, set_device=False)


def _choose_a_gpu():
    assert build_mesh(2, 1).device_type == "cuda"
    assert torch.cuda.current_device() == dist.get_rank()


def test_a_mesh_chooses_a_gpu_for_a_script_that_has_not():
    run_on_gpus("H100", 2, _choose_a_gpu, set_device=False)


def _bind_a_gpu():
    """As torch 2.16 does for every "nccl" group, which it then splits off the default one."""
    gpu = torch.device("cuda", int(os.environ["RANK"]))
    torch.zeros(1, device=gpu)
    dist.init_process_group("nccl", device_id=gpu)
    grids = [Grid.of(build_mesh(ring, 4 // ring)) for ring in (1, 2)]
    assert TIMELINE.host_syncs == ["torch.cuda.synchronize"] * 2
    for grid in grids:
        assert transport.all_gather(torch.tensor(gpu.index), grid).tolist() == [0, 1, 2, 3]


def test_a_group_that_is_bound_to_a_gpu():
    run_on_gpus("H100", 4, _bind_a_gpu, backend=None, set_device=False)


def _share_a_gpu():
    torch.cuda.set_device(0)
    for ring in (1, 2):
        with TIMELINE.recording() as launches:
            cases.check_case(CASE, build_mesh(ring, 2 // ring))
        assert not any(launch.kernel.startswith("nccl") for launch in launches)


def test_ranks_that_share_a_gpu_go_through_the_host():
    run_on_gpus("H100", 2, _share_a_gpu, backend="gloo")
