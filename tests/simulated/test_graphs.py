"""CUDA graphs on simulated GPUs: what is captured replays exactly on new values, and the rest is refused by name."""

import copy
import gc
import os
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cp_kernels
from cp_kernels import Sharding
from cp_kernels.ops import copy_jobs
from cp_kernels.peers import sockets
from cp_kernels.peers.communicators import build_mesh
from cp_kernels.runtime import plans
from tests.marks import extended
from tests.simulator import TIMELINE, GpuFault, driver, run_on_gpus

LENGTH = 29


@contextmanager
def capture():
    silent = mock.patch.object(sockets.Link, "all_gather", side_effect=AssertionError("the hosts met in a capture"))
    with silent, TIMELINE.capture() as graph:
        yield graph


def draw(seed):
    return torch.randn(3, 1, LENGTH, 4, 16, generator=torch.Generator().manual_seed(seed)).bfloat16()


def assert_exact(out, whole, sharding, **options):
    right = cp_kernels.attention(*whole.float(), **options)
    torch.testing.assert_close(out.cpu().float(), sharding.split(right), rtol=0, atol=2e-2)


def _replay(ring, ulysses, **options):
    sharding = Sharding.balanced(LENGTH, build_mesh(ring, ulysses))
    static = sharding.split(draw(0).cuda(), dim=2)
    attend = partial(cp_kernels.attention, *static, sharding=sharding, causal=True, **{"ops": "cuda", **options})
    attend()
    with TIMELINE.recording() as launches, capture() as graph:
        out = attend()
    assert any(launch.kernel.startswith("nccl::") for launch in launches)
    for cache in (plans._plan, copy_jobs.packing_jobs, copy_jobs.pair_jobs):  # the graph still needs their tables
        cache.cache_clear()
    gc.collect()
    static.copy_(sharding.split(draw(1).cuda(), dim=2))
    graph.replay()
    assert_exact(out, draw(1), sharding, causal=True)
    assert torch.equal(attend(), out)  # and the ranks are still in step


def _replay_on_each_mesh():
    _replay(2, 1)
    _replay(1, 2)


def test_a_replay_is_exact():
    run_on_gpus("H100", 2, _replay_on_each_mesh)


@pytest.mark.parametrize("options", extended({}, {"block": "triton", "ops": "triton"}))
def test_on_two_dims(options):
    run_on_gpus("H100", 4, partial(_replay, 2, 2, **options))


def _refusals():
    mesh, x = build_mesh(2, 1), torch.ones(1, 8, 2, 16, dtype=torch.bfloat16, device="cuda")
    attend = partial(cp_kernels.attention, x, x, x, sharding=Sharding.contiguous(16, mesh), ops="cuda")
    over_gloo = Sharding.contiguous(16, dist.new_group(backend="gloo"))
    boundaries = torch.tensor([0, 5, 16], device="cuda")
    for sharding in (attend.keywords["sharding"], over_gloo):
        attend(sharding=sharding)
    for options, message in (
        ({"causal": True}, "the first call with these shardings and this mask"),
        ({"dropout": 0.1}, "dropout"),
        ({"sharding": None, "mesh": mesh}, "the exchange of the ranks' lengths"),
        ({"key_mask": torch.ones(1, 8, dtype=torch.bool)}, "a key_mask on the CPU"),
        ({"cu_seqlens": boundaries}, "cu_seqlens on the GPU"),
        ({"sharding": over_gloo}, "cuda tensors that travel as cpu ones"),
    ):
        with capture(), pytest.raises(ValueError, match=f"a CUDA graph cannot capture {message}"):
            attend(**options)
    assert torch.equal(attend(), x)

    with TIMELINE.capture():  # the simulator's own rule
        work = dist.all_reduce(x, group=mesh.get_group("ring"), async_op=True)
    work.wait()
    with pytest.raises(GpuFault, match="ends before its stream has waited"):
        TIMELINE.check()


def test_what_cannot_be_captured_is_refused():
    run_on_gpus("H100", 2, _refusals)


def is_left_out_by_inductor(node):
    from torch._inductor.utils import is_cudagraph_unsafe_fx_node

    return is_cudagraph_unsafe_fx_node(node)


def _compiled(ring, ulysses):
    """Inductor cannot compile here, so its steps are played on the traced graph: warm up in a pool, capture, replay."""
    mesh, graphs = build_mesh(ring, ulysses), []
    sharding = Sharding.cat(Sharding.contiguous(5, mesh), Sharding.zigzag(8, mesh), Sharding.balanced(16, mesh))
    attend = torch.compile(
        partial(cp_kernels.attention, sharding=sharding, causal=True, ops="cuda"),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    static = [x.clone() for x in sharding.split(draw(0).cuda(), dim=2)]
    before = TIMELINE.made_by_this_thread()
    out = attend(*static)
    gc.collect()
    assert TIMELINE.made_by_this_thread() - before == {TIMELINE.owner_of(out)}
    (node,) = (each for each in graphs[0].graph.nodes if "cp_kernels" in str(each.target))
    assert not is_left_out_by_inductor(node) and all(x.meta["example_value"].is_cuda for x in node.all_input_nodes)

    with capture() as graph:
        out = attend(*static)
    for x, new in zip(static, sharding.split(draw(1).cuda(), dim=2), strict=True):
        x.copy_(new)
    graph.replay()
    assert_exact(out, draw(1), sharding, causal=True)

    out = attend(*static, cu_seqlens=torch.tensor([0, 9, LENGTH]))  # a replay would not read those
    assert any(is_left_out_by_inductor(each) for each in graphs[1].graph.nodes if "attention" in str(each.target))
    assert_exact(out, draw(1), sharding, causal=True, cu_seqlens=[0, 9, LENGTH])


@pytest.mark.parametrize(("ring", "ulysses"), extended((2, 1), (1, 2)))
def test_compiled_inference_is_an_op_that_inductor_may_capture(ring, ulysses):
    run_on_gpus("H100", 2, _compiled, ring, ulysses)


def _models():
    from bench.suites.warm import flux, llama

    os.environ["CP_KERNELS_OPS"] = "cuda"
    for build, degrees in ((llama, {"ring": 2}), (flux, {"ulysses": 2})):
        stock, inputs = build(1)
        model = cp_kernels.parallelize(copy.deepcopy(stock).cuda(), **degrees)
        static = {name: x.cuda() if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
        name = next(iter(inputs))
        with torch.no_grad():
            with capture(), pytest.raises(ValueError, match="a CUDA graph cannot capture a model's first call"):
                model(**static)
            model(**static)
            _check_that_the_gpu_is_never_idle(partial(model, **static))
            with pytest.raises(ValueError, match=f"disagree on the .* of {name}"):
                model(**static | {name: static[name].roll(dist.get_rank(), 1)})
            with capture() as graph:
                out = model(**static)[0]
            inputs[name] = inputs[name].flip(1)
            static[name].copy_(inputs[name])
            graph.replay()
            torch.testing.assert_close(out.cpu(), stock(**inputs)[0], rtol=1e-4, atol=1e-4)
        with capture(), pytest.raises(ValueError, match="a CUDA graph cannot capture a model's call with gradients"):
            model(**static)
        with torch.no_grad():
            assert torch.equal(model(**static)[0], out)


@torch.no_grad()
def _compiled_models():
    from bench.suites.warm import flux, llama

    os.environ["CP_KERNELS_OPS"], graphs = "cuda", []
    for build, degrees in ((llama, {"ring": 2}), (flux, {"ulysses": 2})):
        stock, inputs = build(2)
        model = cp_kernels.parallelize(copy.deepcopy(stock).cuda(), **degrees)
        model = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        out = model(**{name: x.cuda() if isinstance(x, torch.Tensor) else x for name, x in inputs.items()})[0]
        torch.testing.assert_close(out.cpu(), stock(**inputs)[0], rtol=1e-4, atol=1e-4)
        nodes = list(graphs[-1].graph.nodes)
        first, *_, last = (index for index, node in enumerate(nodes) if "cp_kernels.attention" in str(node.target))
        # Inductor drops the ops that build a layout, since nothing reads their results.
        between = (node for node in nodes[first : last + 1] if "_layout" not in str(node.target))
        assert not any(map(is_left_out_by_inductor, between))


@pytest.mark.slow
def test_a_compiled_models_layers_may_be_one_graph():
    pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    run_on_gpus("H100", 2, _compiled_models)


def _check_that_the_gpu_is_never_idle(step):
    """Whenever the host waits, all of the step's messages are queued, and it does not wait for those."""
    real, waits = TIMELINE.synchronize, []

    def synchronize(cause, clock):
        waits.append((len(TIMELINE.launches), clock))
        real(cause, clock)

    with mock.patch.object(TIMELINE, "synchronize", synchronize):
        step()
    end = TIMELINE.clock_of(stream := driver.current_stream())[stream]
    assert waits and all(launched == len(TIMELINE.launches) and clock[stream] < end - 20 for launched, clock in waits)


@pytest.mark.extended
def test_a_model_is_captured_and_its_check_stalls_nothing():
    pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    run_on_gpus("H100", 2, _models)
