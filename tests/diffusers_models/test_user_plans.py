"""Plans and processors that `models.py` does not describe: exact, since they get sharded tensors."""

import pytest
import torch
from diffusers import ModelMixin
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput
from diffusers.models.attention import AttentionMixin, AttentionModuleMixin
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor
from torch import nn

import cp_kernels
from tests.diffusers_models.compare import (
    assert_infers_alike,
    assert_same,
    assert_trains_alike,
    enable,
    gradients_of,
    loss_of,
    pair,
    plain,
)
from tests.diffusers_models.test_switching import count_all_gathers
from tests.diffusers_models.zoo import FLUX, LTX, QWEN, WAN, build, inputs_for
from tests.ranks import run_ranks

TOKENS, ROWS, GATHER = ContextParallelInput(1), ContextParallelInput(0), ContextParallelOutput(1)
FLUX_IMAGE = {"hidden_states": TOKENS, "img_ids": ROWS}
FLUX_PLAN = {"": FLUX_IMAGE | {"encoder_hidden_states": TOKENS, "txt_ids": ROWS}, "norm_out": GATHER}


class Processor:
    _attention_backend = None
    _parallel_config = None

    def __call__(self, attn, hidden_states, **options):
        query, key, value = attn.to_qkv(hidden_states).unflatten(-1, (3, 3, 8)).unbind(2)
        options |= {"backend": self._attention_backend, "parallel_config": self._parallel_config}
        return dispatch_attention_fn(query, key, value, **options).flatten(2)


class Attention(nn.Module, AttentionModuleMixin):
    def __init__(self):
        super().__init__()
        self.to_qkv = nn.Linear(24, 72)
        self.set_processor(Processor())

    def forward(self, hidden_states, **options):
        return self.processor(self, hidden_states, **options)


class OwnModel(ModelMixin, AttentionMixin):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.attn, self.proj_out = Attention(), nn.Linear(24, 4)

    def forward(self, hidden_states, encoder_hidden_states=None, **options):
        text = [] if encoder_hidden_states is None else [encoder_hidden_states]
        joint = self.attn(torch.cat([hidden_states, *text], 1), **options)
        return (self.proj_out(joint[:, : hidden_states.shape[1]]),)


def _own_pair(*split, ring):
    plan = {"": dict.fromkeys(split, TOKENS), "proj_out": GATHER}
    return enable(OwnModel(), ring=ring, cp_plan=plan), plain(OwnModel())


def _own_inputs(image, text=None):
    inputs = {"hidden_states": torch.randn(2, image, 24)}
    return inputs if text is None else inputs | {"encoder_hidden_states": torch.randn(2, text, 24)}


def _own_model():
    model, twin = _own_pair("hidden_states", "encoder_hidden_states", ring=3)
    for image, text in ((7, 5), (8, 5), (6, 6), (2, None), (7, None)):  # 7 and 8 look alike on ranks 0 and 2
        assert_trains_alike(model, twin, _own_inputs(image, text))
    for options in ({"is_causal": True}, {"attn_mask": torch.randn(7, 7)}):
        assert_trains_alike(model, twin, _own_inputs(7) | options)

    for options in ({"is_causal": True}, {"attn_mask": torch.randn(12, 12)}):
        assert_trains_alike(model, twin, _own_inputs(7, 5) | options)
    assert_trains_alike(model, twin, _own_inputs(7, 2))
    expanded = cp_kernels.broadcast(model, torch.randn(7).expand(7, 7))  # dense on all ranks but the first
    assert_trains_alike(model, twin, _own_inputs(7) | {"attn_mask": expanded})
    with pytest.raises(ValueError, match=r"must broadcast to .* 6 keys"):
        model(**_own_inputs(6), attn_mask=torch.randn(1, 1, 2, 2))
    assert_trains_alike(model, twin, _own_inputs(9, 4))


def test_a_model_of_the_users_own():
    run_ranks(3, _own_model)


class PoolingProcessor(Processor):
    def __call__(self, attn, hidden_states, query, **options):
        options |= {"backend": self._attention_backend, "parallel_config": self._parallel_config}
        key = hidden_states.unflatten(-1, (3, 8))
        return hidden_states + dispatch_attention_fn(query, key, key, **options).flatten(2)


def _whole_tensors_as_long_as_a_share():
    model, twin = _own_pair("hidden_states", ring=3)
    for module in (model, twin):
        module.attn.set_processor(PoolingProcessor())
    assert_infers_alike(model, plain(twin), _own_inputs(2) | {"query": torch.randn(2, 1, 3, 8)})

    model, twin = enable(OwnModel(), ring=3, cp_plan={"": {"hidden_states": TOKENS}}), plain(OwnModel())
    inputs = _own_inputs(7)  # a plan that gathers nothing gives each rank its share
    assert_same(model(**inputs)[0], twin(**inputs)[0].tensor_split(3, 1)[torch.distributed.get_rank()])


def test_whole_tensors_as_long_as_a_share():
    run_ranks(3, _whole_tensors_as_long_as_a_share)


def _flux_plan():
    model, twin = pair(FLUX, ulysses=2, cp_plan=FLUX_PLAN)
    mask = {"joint_attention_kwargs": {"attention_mask": torch.rand(2, 16) > 0.3}}
    assert_trains_alike(model, twin, inputs_for(FLUX, text=1) | mask)
    assert count_all_gathers(model, inputs_for(FLUX)) <= 1

    for module in (model, twin):
        module.zero_grad()
        module.enable_gradient_checkpointing()
        sum(loss_of(module(**inputs_for(FLUX, text=text))) for text in (5, 6)).backward()
    assert_same(gradients_of(model), gradients_of(twin))


def _ltx_with_split_text():
    plan = dict(build(LTX)._cp_plan)
    plan[""] = plan[""] | {"timestep": TOKENS}
    assert_trains_alike(*pair(LTX, ring=2, cp_plan=plan), inputs_for(LTX))


def _wan_with_whole_text():
    plan = dict(build(WAN)._cp_plan) | {"proj_out": [GATHER]}
    assert_trains_alike(*pair(WAN, ring=2, cp_plan=plan), inputs_for(WAN, grid=(1, 4, 4), text=8))


def _ip_adapter():
    model, twin = pair(FLUX, ring=2)
    for module in (model, twin):
        torch.manual_seed(4)
        module.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(48, 8))
    for tokens in (4, 8):  # 8 is also rank 0's share of the image
        images = {"joint_attention_kwargs": {"ip_hidden_states": [torch.randn(2, tokens, 8)]}}
        assert_trains_alike(model, plain(twin), inputs_for(FLUX) | images)


@pytest.mark.parametrize("case", [_flux_plan, _ltx_with_split_text, _wan_with_whole_text, _ip_adapter])
def test_other_plans_and_processors_for_known_models(case):
    run_ranks(2, case)


class LocalProcessor(FluxAttnProcessor):
    def __call__(self, attn, hidden_states, *args):
        return plain_processor()(attn, hidden_states, *args)


def plain_processor():
    processor = FluxAttnProcessor()
    processor._attention_backend = "native"
    return processor


def _plans_that_leave_things_out():
    model, twin = pair(FLUX, ring=2, cp_plan={"": FLUX_IMAGE, "proj_out": GATHER})
    for text in (7, 8):  # whole text beside a split image; the second is as long as a shard of the image
        assert_trains_alike(model, twin, inputs_for(FLUX, grid=(1, 4, 4), text=text))

    model, twin = _own_pair("hidden_states", ring=2)
    model(**{name: x * 0 for name, x in _own_inputs(8, 4).items()})  # a warm-up, in which shards look whole
    assert_trains_alike(model, twin, _own_inputs(8, 4))

    plan = dict(build(WAN)._cp_plan) | {"blocks.*": {"encoder_hidden_states": TOKENS}}
    assert_trains_alike(*pair(WAN, ring=2, cp_plan=plan), inputs_for(WAN, text=8))

    # The joint rotary table is cut in two, but each rank holds part of the text and part of the image.
    rope = dict.fromkeys((0, 1), ContextParallelInput(0, split_output=True))
    plan = {"": {"hidden_states": TOKENS, "encoder_hidden_states": TOKENS}, "pos_embed": rope, "proj_out": GATHER}
    model, twin = pair(FLUX, ring=2, cp_plan=plan)
    report = cp_kernels.verify(model, **inputs_for(FLUX, grid=(1, 4, 4), text=8))
    assert report.ok and report.gathers

    for cp_plan in (None, FLUX_PLAN):
        model, twin = pair(FLUX, ring=2, cp_plan=cp_plan)
        for processor in (LocalProcessor(), FluxAttnProcessor()):
            model.set_attn_processor(processor)
            assert_infers_alike(model, twin, inputs_for(FLUX))

    for plan, message in (
        ({"blocks.0": GATHER}, "no module"),
        ({"": {"latents": TOKENS}}, "no argument"),
        ({"pos_embed": {0: TOKENS}}, "split_output=True"),
        ({"proj_out": TOKENS}, "must be a dict or ContextParallelOutput"),
    ):
        with pytest.raises(ValueError, match=message):
            enable(build(QWEN), ring=2, cp_plan=plan)
    assert_trains_alike(cp_kernels.parallelize(OwnModel(), ring=2), plain(OwnModel()), _own_inputs(7, 5))


def test_plans_that_leave_things_out_are_exact_and_malformed_ones_are_refused():
    run_ranks(2, _plans_that_leave_things_out)
