"""torch.compile under parallelism."""

import contextlib
import copy
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel

import cp_kernels
from cp_kernels.model.blocks import innermost_blocks
from tests.diffusers_models import catalog
from tests.diffusers_models.compare import assert_infers_alike, assert_same, assert_trains_alike, pair, train_once
from tests.diffusers_models.test_every_model import ALL, WITH_GATHERS, in_fp32, run_once
from tests.diffusers_models.test_training import add_lora
from tests.diffusers_models.test_user_plans import FLUX_PLAN
from tests.diffusers_models.test_without_a_plan import SD3, sd3_inputs
from tests.diffusers_models.zoo import FLUX, HELIOS, QWEN, WAN, inputs_for
from tests.drift import assert_ranks_agree
from tests.marks import extended, slow
from tests.ranks import run_ranks


def _fullgraph(name, ring, ulysses, backend):
    model, twin = pair(name, ring, ulysses, num_layers=1, num_single_layers=0)
    inputs = inputs_for(name, grid=(1, 4, 4), text=8)  # even, so that the ranks share their compiled kernels
    assert_trains_alike(model, twin, inputs, torch.compile(model, fullgraph=True, backend=backend))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "ring", "ulysses"), [*extended((QWEN, 2, 1)), *slow((FLUX, 1, 2))])
def test_fullgraph(name, ring, ulysses, backend):
    run_ranks(2, _fullgraph, name, ring, ulysses, backend)


def _changed_before_the_first_call():
    model, twin = pair(QWEN, ulysses=2, num_layers=1)
    model.set_attn_processor(type(model.transformer_blocks[0].attn.processor)())
    model.enable_gradient_checkpointing()
    for module in (model, twin):
        add_lora(module, ["proj_out"])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_trains_alike(model, twin, inputs_for(QWEN, text=1), compiled)


@pytest.mark.slow
def test_fullgraph_with_lora_checkpointing_and_fewer_text_tokens_than_ranks():
    run_ranks(2, _changed_before_the_first_call)


def _different_inputs():
    model, twin = pair(FLUX, ring=2, num_layers=1, num_single_layers=0)
    second = copy.deepcopy(model)  # whose first call could pass for the first model's second
    for module in (model, second):
        module.compile(fullgraph=True, backend="eager")
    assert_infers_alike(model, twin, inputs_for(FLUX))
    with torch.no_grad(), pytest.raises(Exception, match="disagree on the values of hidden_states"):
        second(**inputs_for(FLUX, seed=dist.get_rank()))
    with cp_kernels.unsharded(model):
        assert_infers_alike(model, twin, inputs_for(FLUX, seed=dist.get_rank()))


@pytest.mark.slow
def test_a_compiled_first_call_checks_its_inputs_too():
    run_ranks(2, _different_inputs)


def _repeated_blocks(name):
    model, twin = pair(name, ring=2, num_single_layers=0)
    counter = CompileCounterWithBackend("eager")
    model.compile_repeated_blocks(fullgraph=True, backend=counter)
    model.enable_gradient_checkpointing()
    counts = []
    for step in range(3):
        assert_trains_alike(model, twin, inputs_for(name, grid=(1, 3, 5 + step), text=7 + 3 * step))
        counts.append(counter.frame_count)
    assert 0 < counts[1] == counts[-1]  # the second shape made the lengths symbolic


@pytest.mark.extended
@pytest.mark.parametrize("name", [QWEN, *(pytest.param(name, marks=pytest.mark.slow) for name in (FLUX, WAN, HELIOS))])
def test_compile_repeated_blocks_over_changing_lengths(name):
    run_ranks(2, _repeated_blocks, name)


def _users_plan():
    model, twin = pair(FLUX, ring=2, cp_plan=FLUX_PLAN, num_layers=1, num_single_layers=0)
    model.enable_gradient_checkpointing()
    assert_trains_alike(model, twin, inputs_for(FLUX), torch.compile(model, backend="eager"))


@pytest.mark.slow
def test_a_users_plan_is_exact_under_compile():
    run_ranks(2, _users_plan)


def _compile(model, how, backend):
    if how == "model":
        return torch.compile(model, fullgraph=True, backend=backend)
    for block in innermost_blocks(model):
        block.compile(fullgraph=True, backend=backend)
    return model


def _on_sharded_tensors(how, backend, ring, ulysses, checkpointed=False):
    """Each length is exact, and the later ones recompile no more often than for the unsharded model."""
    batches = [sd3_inputs(height, text) for height, text in ((4, 7), (5, 8), (7, 9), (8, 14))]
    counts = []
    for model in (catalog.build(SD3), cp_kernels.parallelize(catalog.build(SD3), ring=ring, ulysses=ulysses)):
        torch.compiler.reset()
        if checkpointed:
            model.enable_gradient_checkpointing()
        # Dynamo alone decides how often the unsharded one is compiled.
        counter = CompileCounterWithBackend(backend if counts else "eager")
        call = _compile(model, how, counter)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*not compiled")
            assert_trains_alike(model, catalog.build(SD3), batches[0], call)
            first = counter.frame_count
            for inputs in batches[1:]:
                assert_trains_alike(model, catalog.build(SD3), inputs, call)
        counts.append(counter.frame_count - first)
    assert 0 < counts[1] <= counts[0], counts


@pytest.mark.parametrize(
    "options",
    [
        *extended(["blocks", "eager", 2, 1]),
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for backend in ("aot_eager", "inductor")
            for options in (["blocks", backend, 1, 2], ["model", backend, 2, 1, True])
        ),
    ],
    ids=str,
)
def test_sharded_tensors_compile_once_for_all_lengths(options):
    run_ranks(2, _on_sharded_tensors, *options, timeout=900)


def _with_hooks_dropout_and_ddp():
    model, twin = pair(FLUX, ring=2, num_layers=1, num_single_layers=0)
    for each in (model, twin):
        each.kept = kept = []
        each.transformer_blocks[0].ff.register_forward_hook(lambda *call, kept=kept: kept.append(call[2].roll(1, 1)))
        each.transformer_blocks[0].attn.to_v.register_forward_hook(lambda *call: call[2] - call[2].mean(1, True))
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not compiled")
        got = train_once(model, inputs_for(FLUX), DistributedDataParallel(model, find_unused_parameters=True))
        right = train_once(twin, inputs_for(FLUX))
        assert not any(got[name].any() for name in got.keys() - right.keys())  # a graph gives zeros for unused weights
        assert_same({name: got[name] for name in right}, right)
        assert_same(model.kept[0] + 0, twin.kept[0])
        model.transformer_blocks[0].ff.net[1].p = 0.5
        inputs = inputs_for(FLUX)
        first, second = (model(**inputs).sample for _ in range(2))
    assert_ranks_agree(first)
    assert not torch.equal(first, second)


@pytest.mark.extended
def test_a_compiled_block_with_hooks_and_dropout_under_ddp():
    run_ranks(2, _with_hooks_dropout_and_ddp)


def _compiles(name, how, parallel):
    model, twin = catalog.build(name), catalog.build(name)
    if parallel:
        model._cp_plan = None
        cp_kernels.parallelize(model, ring=2)
    torch.compiler.reset()
    inputs, counter = catalog.inputs_for(name, twin), CompileCounterWithBackend("eager")
    with warnings.catch_warnings(), torch._dynamo.config.patch(recompile_limit=32), in_fp32(name):
        warnings.filterwarnings("error", ".*not compiled")
        assert_same(run_once(model, inputs, _compile(model, how, counter)), run_once(twin, inputs))
    assert counter.frame_count


def _survey(names, how):
    """What went wrong, by model: None for one that does not compile unsharded either."""
    faults = {}
    for name in names:
        try:
            _compiles(name, how, parallel=True)
        except Exception:
            faults[name], fault = None, traceback.format_exc()
            with contextlib.suppress(Exception):
                _compiles(name, how, parallel=False)
                faults[name] = fault
    return faults


# These two pick tokens by a mask's values, and a graph that does so runs eagerly.
_GATHER_NOTHING = [
    name
    for name in ALL
    if name not in (*WITH_GATHERS, "MochiTransformer3DModel", "HunyuanVideoFramepackTransformer3DModel")
]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["blocks", "model"])
@pytest.mark.parametrize("first", range(0, len(_GATHER_NOTHING), 13))
def test_every_model_that_compiles_unsharded_does_on_sharded_tensors(first, how):
    names = _GATHER_NOTHING[first : first + 13]
    for faults in run_ranks(2, _survey, names, how, timeout=900):
        assert not any(faults.values()) and 2 * len(faults) <= len(names), faults
