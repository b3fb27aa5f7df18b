"""The meshes that the package builds: their groups, timeouts, stream priority and lifetime."""

import gc
import warnings
import weakref
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from cp_kernels.parallel import transport
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.communicators import build_mesh
from tests import cases
from tests.ranks import run_ranks

TIMEOUT = timedelta(seconds=217)  # no default of torch's


def options_of(group, device="cpu"):
    backend = group._get_backend(torch.device(device))
    return getattr(backend, "wrapped_pg", backend).options


def group_count():
    return len(dist.distributed_c10d._world.pg_map)


def restart(path, backend="gloo", timeout=TIMEOUT, **options):
    rank, world = dist.get_rank(), dist.get_world_size()
    store = dist.FileStore(str(path), world)
    store.set(f"here {rank}", "")  # a rank that left early would close its connections under the others
    store.wait([f"here {other}" for other in range(world)], TIMEOUT)
    dist.destroy_process_group()
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout, **options)


def assert_reaches_all_ranks(mesh):
    ranks = transport.all_gather(torch.tensor(dist.get_rank()), Grid.of(mesh))
    assert ranks.tolist() == list(range(dist.get_world_size()))


def _own_groups():
    dist.new_group([0])  # the ranks now have different numbers of groups
    for ring, ulysses in ((4, 1), (2, 2), (1, 4)):
        mesh = build_mesh(ring, ulysses)
        assert (mesh.device_type, mesh.mesh_dim_names, mesh.shape) == ("cpu", ("ring", "ulysses"), (ring, ulysses))
        for name in mesh.mesh_dim_names:
            group = mesh.get_group(name)
            assert group is not dist.group.WORLD
            assert dist.get_process_group_ranks(group) == mesh[name].mesh.tolist()
            assert options_of(group)._timeout == TIMEOUT
        assert_reaches_all_ranks(mesh)
    cases.check_case(cases.EVERYTHING, build_mesh(2, 2))

    count = group_count()
    assert build_mesh(4, 1) is build_mesh(4, 1)
    for degrees in ((2, 1), (-2, -2)):
        with pytest.raises(ValueError, match="do not fit the world of 4 ranks"):
            build_mesh(*degrees)
    assert group_count() == count


@pytest.mark.extended
def test_groups_are_its_own_with_the_default_timeout_and_are_made_once():
    run_ranks(4, _own_groups, timeout=TIMEOUT.seconds)


def test_without_a_default_group():
    with pytest.raises(RuntimeError, match="init_process_group first"):
        build_mesh(1, 1)


def _one_rank():
    assert Grid.of(build_mesh(1, 1)) == Grid()


def test_one_rank():
    run_ranks(1, _one_rank)


def _new_default_groups(folder):
    for index, (backend, debug) in enumerate((("gloo", "OFF"), ("cpu:gloo", "OFF"), ("gloo", "DETAIL"))):
        old = weakref.ref(build_mesh(2, 1))
        dist.set_debug_level(getattr(dist.DebugLevel, debug))
        restart(folder / str(index), backend, timeout := TIMEOUT + timedelta(seconds=index))
        gc.collect()
        assert old() is None
        assert options_of(build_mesh(2, 1).get_group("ring"))._timeout == timeout
        assert_reaches_all_ranks(build_mesh(2, 1))


def test_a_mesh_goes_with_its_default_group(tmp_path):
    run_ranks(2, _new_default_groups, tmp_path)


def _nccl_stand_in(config):
    """Real groups over gloo, which ignores the options that NCCL would get."""
    with (
        mock.patch.object(dist, "get_backend_config", return_value=config),
        mock.patch.object(dist, "ProcessGroupNCCL", SimpleNamespace(Options=SimpleNamespace), create=True),
        mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group,
        mock.patch.multiple(torch.cuda, is_initialized=lambda: False, device_count=lambda: 8),
        mock.patch.object(torch.cuda, "set_device") as set_device,
        mock.patch.dict("os.environ", LOCAL_RANK="5"),
    ):
        assert build_mesh(2, 1).device_type == "cuda"
    set_device.assert_called_once_with(5)
    calls = new_group.call_args_list
    assert [call.args for call in calls] == [([0, 1], TIMEOUT), ([dist.get_rank()], TIMEOUT)]
    first, second = (call.kwargs["pg_options"] for call in calls)
    assert first is not second
    assert vars(first) == vars(second) == {"is_high_priority_stream": True, "_timeout": TIMEOUT}


@pytest.mark.parametrize("config", ["cuda:nccl", "cpu:gloo,cuda:nccl"])
def test_each_nccl_group_asks_for_high_priority(config):
    run_ranks(2, _nccl_stand_in, config, timeout=TIMEOUT.seconds)


def _real_nccl(folder, backend, bound):
    device, world = torch.device("cuda", dist.get_rank()), dist.get_world_size()
    torch.cuda.set_device(device)
    restart(folder / "store", backend, device_id=device if bound else None)
    for ring in (ring for ring in range(1, world + 1) if world % ring == 0):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*_timeout was specified")
            mesh = build_mesh(ring, world // ring)
        for group in mesh.get_all_groups():
            options = options_of(group, "cuda")
            assert group is not dist.group.WORLD
            assert (options.is_high_priority_stream, options._timeout) == (True, TIMEOUT)
            dist.all_reduce(total := torch.ones(1, device=device), group=group)
            assert total.item() == group.size()
    assert not options_of(dist.group.WORLD, "cuda").is_high_priority_stream
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_real_nccl_groups_have_high_priority_and_the_default_timeout(tmp_path, backend, bound):
    run_ranks(min(torch.cuda.device_count(), 4), _real_nccl, tmp_path, backend, bound)
