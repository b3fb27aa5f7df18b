"""Which process groups a model's messages travel on."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import FluxTransformer2DModel, ParallelConfig, attention_backend

import cp_kernels
from cp_kernels.integrations.diffusers import compat
from cp_kernels.model.state import parallelism_of
from cp_kernels.parallel.mesh import Grid
from cp_kernels.peers.communicators import build_mesh
from tests.attention.test_communicators import group_count
from tests.diffusers_models.compare import assert_infers_alike, assert_trains_alike, config, enable, plain
from tests.diffusers_models.zoo import FLUX, build, inputs_for
from tests.ranks import make_mesh, run_ranks
from tests.traffic import recording

SMALL = {"num_layers": 1, "num_single_layers": 0}


def assert_trains_on(mesh, model):
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as post:
        assert_trains_alike(model, plain(build(FLUX, **SMALL)), inputs_for(FLUX))
    assert {op.group for posted in post.call_args_list for op in posted.args[0]} == {mesh.get_group("ring")}
    assert parallelism_of(model).grid == Grid.of(mesh)


def enabled_first(**flags):
    model = build(FLUX, **SMALL)
    model.enable_parallelism(config=config(ring=2, **flags))
    return model


def _backend_first(folder):
    ours, shared = build_mesh(2, 1), config(ring=2)
    build(FLUX, **SMALL).save_pretrained(place := folder / str(dist.get_rank()))
    assert_trains_on(ours, enable(build(FLUX, **SMALL), ring=2))
    count = group_count()
    assert_trains_on(ours, cp_kernels.parallelize(cp_kernels.parallelize(build(FLUX, **SMALL), ring=2), ring=2))
    with attention_backend("cp_triton"):
        for given in (shared, ParallelConfig(shared)):
            assert_trains_on(ours, FluxTransformer2DModel.from_pretrained(place, parallel_config=given))
    assert shared.mesh is None
    assert group_count() == count


def test_models_share_our_groups_by_every_route(tmp_path):
    run_ranks(2, _backend_first, tmp_path)


def _backend_second():
    model = enabled_first()
    stock_mesh = compat.mesh_of(model)
    with attention_backend("cp_triton"):
        duplicate = copy.deepcopy(model)
        for each in (model, duplicate):
            each(**inputs_for(FLUX))
            assert_trains_on(build_mesh(2, 1), each)
    assert compat.mesh_of(model) is stock_mesh


def test_a_model_moves_to_our_groups_when_the_backend_comes_second():
    run_ranks(2, _backend_second)


def _compiled():
    model, twin = enabled_first(), plain(build(FLUX, **SMALL))
    model.set_attention_backend("cp_triton")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with cp_kernels.unsharded(model):
        assert_infers_alike(compiled, twin, inputs_for(FLUX))
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as post:
        assert_infers_alike(compiled, twin, inputs_for(FLUX))
    assert {op.group for posted in post.call_args_list for op in posted.args[0]} == {build_mesh(2, 1).get_group("ring")}


@pytest.mark.slow
def test_a_compiled_first_call_moves_too():
    run_ranks(2, _compiled)


def _one_rank_alone():
    model = enabled_first()
    count = group_count()
    if dist.get_rank() == 0:
        with recording() as traffic, attention_backend("cp_triton"), cp_kernels.unsharded(model):
            assert_infers_alike(model, plain(build(FLUX, **SMALL)), inputs_for(FLUX))
        assert (traffic, group_count()) == ([], count)
    with attention_backend("cp_triton"):
        assert_trains_on(build_mesh(2, 1), model)


def test_one_rank_may_choose_the_backend_alone():
    run_ranks(2, _one_rank_alone, timeout=120)


def _never_chosen(patched):
    model = build(FLUX, num_attention_heads=2)
    method = type(model).enable_parallelism
    with compat.cpu_counts_as_a_device():
        (method if patched else method.__wrapped__)(model, config=config(ulysses=2))
    model(**inputs_for(FLUX, grid=(1, 4, 4), text=8), return_dict=False)
    return group_count(), [group.group_name for group in compat.mesh_of(model).get_all_groups()]


def test_another_backend_gets_the_groups_that_diffusers_gives_it():
    assert run_ranks(2, _never_chosen, True) == run_ranks(2, _never_chosen, False)


def _users_mesh(route):
    mesh = make_mesh(ring=2)
    if route == "parallelize":
        model = cp_kernels.parallelize(build(FLUX, **SMALL), mesh=mesh)
    elif route == "backend first":
        model = enable(build(FLUX, **SMALL), ring=2, mesh=mesh)
    else:
        model = enabled_first(mesh=mesh)
        model.set_attention_backend("cp_triton")
    count = group_count()
    assert_trains_on(mesh, model)
    assert group_count() == count


@pytest.mark.parametrize("route", ["parallelize", "backend first", "backend second"])
def test_a_users_mesh_is_left_alone(route):
    run_ranks(2, _users_mesh, route)
