"""Vision-language models, passed whole."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import cp_kernels
from cp_kernels.integrations.transformers import architecture
from tests.known import Known
from tests.ranks import make_mesh, run_ranks
from tests.transformers_models.compare import compare_gradients, compare_outputs, compare_step, padding
from tests.transformers_models.tiny import image_inputs, preload, text_inputs, tiny_pair
from tests.transformers_models.zoo import is_unread, packed_positions

MODELS = ["gemma3", "gemma4", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "llava", "mistral3"]
preload(*MODELS)


def _tokens_in_layers(model):
    seen = []
    layer = architecture.layers(architecture.decoder_of(model))[0]
    layer.register_forward_pre_hook(Known(lambda _, args: seen.append(args[0].shape[1])))
    return seen


def _compare_loss(model, reference, inputs):
    output, right = (each(**inputs, labels=inputs["input_ids"], use_cache=False) for each in (model, reference))
    assert is_unread(output.logits)
    compare_outputs(output.loss, right.loss, "the losses")
    (output.loss + right.loss).backward()
    tower = [x.grad for name, x in reference.named_parameters() if "vis" in name and x.grad is not None]
    assert any(grad.any() for grad in tower)
    compare_gradients(model, reference)


def _exact(ring, ulysses, model_types):
    mesh = make_mesh(ring, ulysses)
    for model_type in model_types:
        model, reference = tiny_pair(model_type, "image-text", {"mesh": mesh})
        inputs, seen = image_inputs(reference), _tokens_in_layers(model)
        length = inputs["input_ids"].shape[1]
        compare_step(model, reference, **inputs, attention_mask=padding(length, left=2, right=3))
        assert seen[0] <= length // (ring * ulysses) + 1
        compare_step(model, reference, **text_inputs())
        model.train().gradient_checkpointing_enable()
        _compare_loss(model, reference.train(), inputs)


@pytest.mark.extended
def test_each_model():
    run_ranks(3, _exact, 3, 1, MODELS)


@pytest.mark.extended
def test_on_a_ring_with_ulysses():
    run_ranks(4, _exact, 2, 2, ["gemma4", "qwen3_vl"])


def _images_attend_both_ways():
    for model_type, marks in (("gemma3", "token_type_ids"), ("gemma4", "mm_token_type_ids")):
        model, reference = tiny_pair(model_type, "image-text")
        inputs = image_inputs(reference)
        causal = reference(**inputs | {marks: 0 * inputs[marks]}).logits
        assert not torch.allclose(model(**inputs).logits, causal, atol=1e-2)
        length = inputs["input_ids"].shape[1]
        compare_step(model, reference, **inputs, position_ids=packed_positions([4, length - 4], [length - 3, 3]))


def test_images_attend_both_ways_in_packed_documents_too():
    run_ranks(3, _images_attend_both_ways)


def _positions():
    model, reference = tiny_pair("qwen3_vl", "image-text")
    inputs = image_inputs(reference)
    ids = inputs["input_ids"]
    axes, _ = reference.model.get_rope_index(
        ids, mm_token_type_ids=inputs["mm_token_type_ids"], image_grid_thw=inputs["image_grid_thw"]
    )
    compare_step(model, reference, **inputs, position_ids=axes)
    text = packed_positions([4, ids.shape[1] - 4], [ids.shape[1] - 3, 3])
    compare_step(model, reference, **inputs, position_ids=torch.cat([text[None], axes]))


def test_three_axes_of_positions_and_a_fourth_for_documents():
    run_ranks(2, _positions)


def _in_step():
    model, reference = tiny_pair("gemma3", "image-text", {"ring": 2, "grad_reduction": "sum"})
    inputs, rank = image_inputs(reference), dist.get_rank()
    with torch.no_grad():
        next(model.model.vision_tower.parameters()).add_(rank)
    with pytest.warns(UserWarning, match="weights differ"):
        _compare_loss(model, reference, inputs)
    with pytest.raises(ValueError, match="values of pixel_values"):
        model(**inputs | {"pixel_values": inputs["pixel_values"] + rank})
    report = cp_kernels.verify(model, **inputs | {"pixel_values": inputs["pixel_values"].requires_grad_()})
    assert report.ok and any("pixel_values" in name for name in report.gradients), report

    model, reference = tiny_pair("gemma3", "image-text")
    inputs["pixel_values"] = inputs["pixel_values"].detach()
    compare_outputs(*(each.model(**inputs, use_cache=False)[0] for each in (model, reference)), "the hidden states")
    scores = reference(**inputs).logits[:, :-1].log_softmax(2).gather(2, inputs["input_ids"][:, 1:, None])[..., 0]
    compare_outputs(cp_kernels.log_probs(model, **inputs), scores, "the log-probabilities")
    for module in (*architecture.layers(model), model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    for _ in range(2):
        _compare_loss(model, reference, inputs)


@pytest.mark.extended
def test_the_tower_is_kept_in_step_and_trains_under_fsdp():
    run_ranks(2, _in_step)


def _boundaries():
    model, reference = tiny_pair("qwen3_vl", "image-text")
    for rows in ([[9, 20]], [[9, 20], [25, 4]]):
        ids = text_inputs()["input_ids"][: len(rows)]
        positions, ends = (
            packed_positions(*rows),
            torch.tensor([0, *(size for row in rows for size in row)]).cumsum(0).int(),
        )
        logits = model(ids, position_ids=positions.expand(3, -1, -1), cu_seq_lens_q=ends, cu_seq_lens_k=ends).logits
        compare_outputs(logits, reference(ids, position_ids=positions, use_cache=False).logits, "the packed logits")


def test_flash_attentions_boundaries_mark_documents_where_positions_cannot():
    run_ranks(2, _boundaries)
