"""Whole scripts in which the ranks used to drift apart. The cases of one test share their ranks."""

import copy
import os
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import cpu_offload
from diffusers.models.transformers import transformer_flux
from peft import LoraConfig
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.parallel import DistributedDataParallel

import cp_kernels
from tests.diffusers_models.compare import (
    assert_infers_alike,
    assert_same,
    enable,
    gradients_of,
    loss_of,
    pair,
    plain,
)
from tests.diffusers_models.test_offload import _generate, _pipeline
from tests.diffusers_models.test_training import _reentrant
from tests.diffusers_models.test_user_plans import GATHER, Processor, _own_inputs, _own_pair
from tests.diffusers_models.zoo import FLUX, HELIOS, LTX2, QWEN, WAN, build, inputs_for
from tests.drift import assert_ranks_agree, by_rank, overlapping, recording_masks, run_cases, train
from tests.known import Known
from tests.ranks import make_mesh

SMALL = {"num_layers": 1, "num_single_layers": 0}


def with_dropout(model, targets=("to_q", "to_v", "add_k_proj", "proj_out"), p=0.1):
    torch.manual_seed(3)
    model.add_adapter(LoraConfig(r=2, target_modules=targets, lora_dropout=p, init_lora_weights=False))
    return model


def noisy(name):
    """Inputs whose noise comes from the default generator, as in a training script."""
    with torch.random.fork_rng(devices=[]):
        inputs = inputs_for(name)
    return inputs | {"hidden_states": torch.randn_like(inputs["hidden_states"]), "timestep": torch.rand(2) / 100}


@contextmanager
def replaying(twin, masks):
    """The twin's dropout uses the ranks' masks, joined."""
    whole = {name: torch.cat(by_rank(mask), 1) for name, (mask,) in masks.items()}
    modules = dict(twin.named_modules())
    handles = [
        modules[name].register_forward_hook(lambda module, args, _, mask=mask: args[0] * mask / (1 - module.p))
        for name, mask in whole.items()
    ]
    with torch.random.fork_rng(devices=[]):
        yield
    for handle in handles:
        handle.remove()


def _lora_dropout():
    for name in (FLUX, QWEN):
        model, twin = (with_dropout(each) for each in pair(name, ring=2, **SMALL))
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, twin)]
        seen = []
        for _ in range(3):
            inputs = noisy(name)
            with recording_masks(model) as masks:
                output = model(**inputs).sample
            with replaying(twin, masks):
                right = twin(**inputs).sample
            assert_same(output, right)
            (output.square().mean() + right.square().mean()).backward()
            assert_same(gradients_of(model), gradients_of(twin))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            assert_ranks_agree(torch.get_rng_state())
            seen += [mask.flatten()[:200].tolist() for mask in by_rank(next(iter(masks.values()))[0])]
        assert len(set(map(tuple, seen))) == len(seen)  # each rank and each step has its own mask

        before = torch.get_rng_state()
        model.eval()(**inputs)
        assert torch.equal(torch.get_rng_state(), before)


def _checkpointed_dropout():
    results = []
    for function in ("off", None, _reentrant):
        model = with_dropout(enable(build(WAN), ring=2), "all-linear")
        model.patch_embedding.requires_grad_()  # a reentrant checkpoint needs an input with a gradient
        if function != "off":
            model.enable_gradient_checkpointing(function)
        sum(loss_of(model(**inputs)) for inputs in (inputs_for(WAN), inputs_for(WAN, text=4, seed=2))).backward()
        results.append(gradients_of(model) | {"next draw": torch.rand(3)})
    for result in results[1:]:
        assert_same(result, results[0])


def _dropout_on_whole_tensors():
    own_plan = dict(build(WAN)._cp_plan) | {"proj_out": [GATHER]}
    for name, cp_plan in ((HELIOS, None), (LTX2, None), (WAN, own_plan)):
        model = with_dropout(enable(build(name, num_layers=1), ring=2, cp_plan=cp_plan), "all-linear")
        inputs = inputs_for(name, grid=(1, 4, 5), text=7)
        first, second = (model(**inputs, return_dict=False) for _ in range(2))
        for output in first:
            assert_same(*by_rank(output.detach()))
        assert_ranks_agree(torch.get_rng_state())
        assert not torch.equal(first[-1], second[-1])


def _two_threads():
    (model, twin), batches = pair(FLUX, ring=2, **SMALL), [inputs_for(FLUX), inputs_for(FLUX)]
    results = overlapping(model.transformer_blocks[0], *(partial(model, **inputs) for inputs in batches))
    torch.testing.assert_close([result[0] for result in results], [twin(**inputs)[0] for inputs in batches])


def _a_failed_call():
    model, inputs = with_dropout(enable(build(FLUX, **SMALL), ring=2)), inputs_for(FLUX)
    before = torch.get_rng_state()
    with pytest.raises(RuntimeError, match="must match"):
        model(**inputs | {"txt_ids": torch.zeros(20, 3)})
    assert torch.equal(torch.get_rng_state(), before)


def test_random_numbers():
    run_cases(2, _lora_dropout, _checkpointed_dropout, _dropout_on_whole_tensors, _a_failed_call, _two_threads)


def _compiled_dropout(backend):
    model = with_dropout(enable(build(FLUX, **SMALL), ring=2), ["proj_out"], p=0.5)
    # The output then depends on nothing but the last dropout's mask.
    model.norm_out.register_forward_hook(lambda module, args, x: x * 0 + 1)
    compiled, seen = torch.compile(model, fullgraph=True, backend=backend), []
    for _ in range(3):
        output = compiled(**noisy(FLUX)).sample
        before = torch.get_rng_state()
        output.sum().backward()
        assert torch.equal(torch.get_rng_state(), before)
        assert_ranks_agree(before)
        seen += [tuple(output[0, first].tolist()) for first in (0, 8)]  # each rank's first token
    assert len(set(seen)) == len(seen)
    inputs = inputs_for(FLUX, seed=dist.get_rank())
    with pytest.raises(ValueError, match=r"the values of .*hidden_states"):
        compiled(**inputs)


@pytest.mark.extended
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_every_compiled_call_is_checked_and_draws_apart(backend):
    run_cases(2, partial(_compiled_dropout, backend))


def _later_calls():
    rank, pipe = dist.get_rank(), _pipeline(FLUX)
    cp_kernels.parallelize(pipe.transformer)
    _generate(pipe, 0)
    prompt = {"prompt_embeds": torch.ones(1, 7, 12), "pooled_prompt_embeds": torch.ones(1, 8), "width": 10}
    torch.manual_seed(rank)
    with pytest.raises(ValueError, match=r"values of hidden_states.*generator=") as caught:
        pipe(**prompt, height=6, num_inference_steps=1)
    assert len(str(caught.value)) < 350
    with pytest.raises(ValueError, match=r"shape and dtype of hidden_states \(") as caught:
        pipe(**prompt, height=6 + 2 * rank, num_inference_steps=1)
    assert "img_ids" not in str(caught.value)

    model, twin = pair(QWEN, ring=2, **SMALL)
    inputs = inputs_for(QWEN)
    assert_infers_alike(model, twin, inputs)
    for change, named in (
        ({"timestep": inputs["timestep"] + rank}, "timestep.*cp_kernels.broadcast"),
        ({"img_shapes": [[(1, 5, 3) if rank else (1, 3, 5)]] * 2}, r"img_shapes\[0\]\[0\]\[1\]"),
        ({"attention_kwargs": {"scale": 1 / (1 + rank)}}, "scale"),
        ({"encoder_hidden_states_mask": None} if rank else {}, "encoder_hidden_states_mask"),
    ):
        with pytest.raises(ValueError, match=named):
            model(**inputs | change)
    for context, named in (
        (torch.set_grad_enabled, "whether gradients are on"),
        (lambda on: torch.autocast("cpu", enabled=on), "autocast"),
        (lambda on: mock.patch.dict(os.environ, CP_KERNELS_SCHEDULE="ring" if on else "staged"), "schedule"),
    ):
        with context(rank == 0), pytest.raises(ValueError, match=named):
            model(**inputs)
    with mock.patch.dict(os.environ, CP_KERNELS_CHECK="0"):
        model(**inputs | {"timestep": inputs["timestep"] + rank})
    for step in range(3):  # a loader for each rank
        batches = [inputs_for(QWEN, text=3 + each, seed=2 * step + each) for each in range(2)]
        assert_same(model(**cp_kernels.broadcast(model, batches[rank]))[0], twin(**batches[0])[0])


def _one_rank_alone():
    model, twin = pair(FLUX, ring=2, **SMALL)
    inputs = inputs_for(FLUX)
    loss = loss_of(model(**inputs))
    with pytest.raises(ValueError, match=r"backward.*forward"):
        model(**inputs) if dist.get_rank() else loss.backward()
    with pytest.raises(ValueError, match="unsharded"):  # rank 0 validates, while rank 1 goes on training
        model.train(dist.get_rank() == 1)(**inputs)
    assert_infers_alike(model.train(), twin, inputs)


def test_inputs_and_settings_are_compared_on_every_call():
    run_cases(2, _later_calls, _one_rank_alone)


def unseeded(name=QWEN):
    model = build(name, **SMALL)
    torch.manual_seed(dist.get_rank())
    for parameter in model.parameters():
        parameter.data += dist.get_rank() * torch.randn_like(parameter)
    return model


def _unseeded_weights():
    def losses(model):
        batches = [inputs_for(QWEN, seed=step) for step in range(3)]
        return train(model, [lambda batch=batch: model(**batch).sample.square().mean() for batch in batches])

    model, twin = enable(unseeded(), ring=2), plain(build(QWEN, **SMALL))
    before = copy.deepcopy(model.state_dict())
    report = cp_kernels.verify(model, **inputs_for(QWEN))
    assert not report.ok and "the ranks' weights differ" in str(report)
    assert_same(model.state_dict(), before, tolerance=0)
    with pytest.warns(UserWarning, match=r"weights differ.*first rank's") as caught:
        got = losses(model)
    assert sum("weights differ" in str(warning.message) for warning in caught) == 1
    assert got == pytest.approx(losses(twin), rel=1e-4)

    torch.manual_seed(dist.get_rank())
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q"]))
    with pytest.warns(UserWarning, match=r"weights differ \(.*lora_A"):
        model(**inputs_for(QWEN))
    assert_ranks_agree(*model.parameters())

    with pytest.raises(ValueError, match=r"transformer_blocks\.1.*build the same model"):
        enable(build(QWEN, num_layers=1 + dist.get_rank()), ring=2)(**inputs_for(QWEN))
    with pytest.warns(UserWarning, match="weights differ"):
        compiled = torch.compile(enable(unseeded(), ring=2), fullgraph=True, backend="eager")
        assert_infers_alike(compiled, plain(build(QWEN, **SMALL)), inputs_for(QWEN))


def _weights_that_are_left_alone(folder):
    twin, inputs, cpu = plain(build(QWEN, **SMALL)), inputs_for(QWEN), torch.device("cpu")
    on_disk = {"num_blocks_per_group": 1, "offload_to_disk_path": str(folder / str(dist.get_rank()))}

    def to_disk(model):
        with mock.patch.object(torch.accelerator, "current_accelerator", lambda: cpu):  # diffusers 0.38 needs one
            model.enable_group_offload(cpu, **on_disk)
        return model

    for prepare in (
        lambda model: cpu_offload(model, cpu) if dist.get_rank() else model,
        to_disk,
        DistributedDataParallel,
    ):
        model = cp_kernels.parallelize(build(QWEN, **SMALL))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*weights differ")
            assert_infers_alike(prepare(model), twin, inputs)


def test_weights(tmp_path):
    run_cases(2, _unseeded_weights, partial(_weights_that_are_left_alone, tmp_path))


def _warm_up_on_zeros():
    model, twin = _own_pair("hidden_states", ring=2)
    inputs = _own_inputs(8, 4)
    model(**{name: torch.zeros_like(x) for name, x in inputs.items()})
    assert_infers_alike(model, twin, inputs)

    model, twin = _own_pair("hidden_states", ring=2)  # a right plan is not blamed for its warm-up
    for x in (torch.zeros(2, 8, 24), torch.randn(2, 8, 24)):
        model(x * 0)
        assert_infers_alike(model, twin, {"hidden_states": x + torch.randn_like(x), "is_causal": True})


class ForgetfulProcessor(Processor):
    def __call__(self, attn, hidden_states, forget=False):
        self._parallel_config = None if forget else self._parallel_config
        return super().__call__(attn, hidden_states)


def _lost_sharding():
    model, twin = pair(FLUX, ring=2, **SMALL)
    inputs, attention = inputs_for(FLUX), model.transformer_blocks[0].attn
    assert_infers_alike(model, twin, inputs)
    with (
        attention.register_forward_pre_hook(
            Known(lambda module, _: setattr(module.processor, "_parallel_config", None))
        ),
        pytest.raises(RuntimeError, match="only this rank's keys"),
    ):
        model(**inputs)
    dispatch = transformer_flux.dispatch_attention_fn
    with (
        mock.patch.object(transformer_flux, "dispatch_attention_fn", lambda *args, **_: dispatch(*args)),
        pytest.raises(RuntimeError, match="only this rank's keys"),
    ):
        model(**inputs)
    assert_infers_alike(model, twin, inputs)

    model, twin = _own_pair("hidden_states", ring=2)  # sharded tensors carry their sharding themselves
    model.attn.set_processor(ForgetfulProcessor())
    own_inputs = _own_inputs(8)
    assert_same(model(**own_inputs, forget=True)[0], twin(**own_inputs)[0])

    model = build(FLUX, **SMALL)
    model.set_attention_backend("cp_triton")
    with (
        context_parallel(make_mesh(ring=2)["ring"], buffers=[torch.ones(4)], buffer_seq_dims=[0]),
        pytest.raises(RuntimeError, match="torch's context_parallel"),
    ):
        model(**inputs)


def test_attention_on_local_keys_never_returns():
    run_cases(2, _warm_up_on_zeros, _lost_sharding)
