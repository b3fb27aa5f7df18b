"""torch.compile under parallelism."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend

import cp_kernels
from tests.diffusers_models.compare import assert_infers_alike, assert_trains_alike, pair
from tests.diffusers_models.test_training import add_lora
from tests.diffusers_models.test_user_plans import FLUX_PLAN
from tests.diffusers_models.zoo import FLUX, HELIOS, QWEN, WAN, inputs_for
from tests.ranks import run_ranks


def _fullgraph(name, ring, ulysses, backend):
    model, twin = pair(name, ring, ulysses, num_layers=1, num_single_layers=0)
    inputs = inputs_for(name, grid=(1, 4, 4), text=8)  # even, so that the ranks share their compiled kernels
    assert_trains_alike(model, twin, inputs, torch.compile(model, fullgraph=True, backend=backend))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "ring", "ulysses"), [(QWEN, 2, 1), pytest.param(FLUX, 1, 2, marks=pytest.mark.slow)])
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


@pytest.mark.extended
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


@pytest.mark.extended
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
