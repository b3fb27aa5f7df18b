"""Model code that reads the number of tokens gets the whole sequence's."""

import copy

import pytest
import torch

import cp_kernels
from cp_kernels.model.state import parallelism_of
from tests.marks import extended, slow
from tests.ranks import make_mesh, run_ranks
from tests.transformers_models.compare import compare_outputs, compare_step, padding
from tests.transformers_models.tiny import preload, text_inputs, tiny_model, tiny_pair
from tests.transformers_models.zoo import build, build_pair, is_unread, packed_positions, tokens, transformers

preload("llama4_text", "gemma4_text", "opt")
INPUTS = text_inputs()
NO_CHUNKS = 1000 if transformers.__version__.startswith("5.17.") else None  # that release fails on None


def _llama4(ring, ulysses):
    mesh = make_mesh(ring, ulysses)
    for settings in ({}, {"attention_chunk_size": NO_CHUNKS, "layer_types": ["full_attention"] * 4}):
        model, reference = tiny_pair("llama4_text", parallel={"mesh": mesh}, attn_scale=1.0, **settings)
        compare_step(model, reference, **INPUTS)
        compare_step(model, reference, **INPUTS, attention_mask=padding(29, left=7))  # chunks start after the padding
        model.train().gradient_checkpointing_enable()
        compare_step(model, reference, **INPUTS, position_ids=packed_positions([8, 21], [13, 3, 13]))
        model.gradient_checkpointing_enable({"use_reentrant": True})
        compare_step(model, reference, **INPUTS)
        scaled = reference(**INPUTS).logits
        reference.model.layers[3].self_attn.attn_temperature_tuning = False
        assert not torch.allclose(scaled, reference(**INPUTS).logits, atol=1e-2), "the scaling does nothing here"
        assert is_unread(model(**INPUTS, labels=INPUTS["input_ids"]).logits)


@pytest.mark.parametrize(("ring", "ulysses"), [*extended((3, 1)), *slow((2, 2))])
def test_llama_4s_query_scaling_and_chunks(ring, ulysses):
    run_ranks(ring * ulysses, _llama4, ring, ulysses)


@pytest.mark.parametrize("kept", [0, 1, 4])
def test_gemma_4s_slice_on_one_device(kept):
    model, reference = tiny_model("gemma4_text"), tiny_model("gemma4_text")
    model.set_attn_implementation("cp_triton")
    inputs = {**INPUTS, "attention_mask": padding(29, left=27), "logits_to_keep": kept}
    compare_outputs(*(each(**inputs).logits[:, -2:] for each in (model, reference)), "the logits")


def _gemma4():
    model, reference = tiny_pair("gemma4_text")
    for kept in (1, 4, torch.tensor([3, 20])):
        compare_outputs(*(each(**INPUTS, logits_to_keep=kept).logits for each in (model, reference)), "the logits")
    hidden = (each.model(**INPUTS, logits_to_keep=4).last_hidden_state[:, -4:] for each in (model, reference))
    compare_outputs(*hidden, "the decoder's outputs")

    settings = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    model, reference = tiny_pair("gemma4_text", parallel={"block": None}, **settings)
    compare_step(model, reference, **INPUTS)
    assert parallelism_of(model).grid.ring == 2  # as the layers with one K/V head need


def test_gemma_4s_slice_and_heads_that_differ_by_layer():
    run_ranks(2, _gemma4)


def _neftune():
    from transformers.integrations.neftune import activate_neftune, deactivate_neftune

    model, reference = build_pair()
    ids, inputs = tokens(2, 400), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach()))
    for positions in ({}, {"position_ids": packed_positions([100, 300], [400])}):
        model(ids, **positions)
        handle = activate_neftune(model, 5.0)
        model(ids, **positions)
        deactivate_neftune(model, handle)
        model(ids, **positions)
        clean, noisy, after = inputs[-3:]
        assert 0.99 < (noisy - clean).abs().max() / (5.0 / (400 * 24) ** 0.5) < 1.001
        assert torch.equal(after, clean)

    for each in (model, reference):
        each.get_input_embeddings().register_forward_hook(_scale_by_place)
    compare_step(model, reference, input_ids=tokens())


def _scale_by_place(module, args, output):
    return output * torch.linspace(1, 2, output.shape[1])[:, None]


def test_neftune_and_other_hooks_on_the_embedding():
    run_ranks(2, _neftune)


def _number(x):
    return x * (1 + torch.arange(x.shape[1]) / 8)[:, None]


class Numbering(transformers.models.llama.modeling_llama.LlamaAttention):
    def forward(self, hidden_states, **kwargs):
        return super().forward(_number(hidden_states), **kwargs)


def _own_attention():
    reference = build()
    reference.model.layers[1].self_attn.__class__ = Numbering
    compare_step(cp_kernels.parallelize(copy.deepcopy(reference)), reference, input_ids=tokens())


def test_an_attention_of_ones_own_may_number_its_tokens():
    run_ranks(2, _own_attention)


def _own_positions():
    model, reference = tiny_pair("opt")
    compare_step(model, reference, **INPUTS, attention_mask=padding(29, left=7))
    compare_outputs(*(each(**INPUTS, labels=INPUTS["input_ids"]).loss for each in (model, reference)), "the losses")


def test_a_model_that_counts_its_own_positions():
    run_ranks(3, _own_positions)
