"""Each family of models, with each kind of batch, against eager attention on one process."""

import pytest
import torch

from tests.marks import all_extended_but, extended
from tests.ranks import run_ranks
from tests.transformers_models.zoo import (
    FAMILIES,
    build_pair,
    check_logits,
    check_loss,
    packed_positions,
    tokens,
)


def _batches(reference):
    ids = tokens()
    right_padding = (torch.arange(19) < torch.tensor([[19], [4]])).long()  # some ranks hold only padding of row 1
    batches = {
        "plain": {"input_ids": ids},
        "right padding": {"input_ids": ids, "attention_mask": right_padding},
        "left padding": {"input_ids": ids, "attention_mask": right_padding.flip(1)},
        "packed alike": {"input_ids": ids, "position_ids": packed_positions([5, 1, 13])},
        "packed differently": {"input_ids": ids, "position_ids": packed_positions([5, 14], [2, 9, 8])},
        "offset positions": {"input_ids": ids, "position_ids": torch.arange(19) + torch.tensor([[0], [19]])},
    }
    # The eager gpt-oss of older releases attends across documents, so it is no reference for them.
    first, second = (
        reference(torch.tensor([[other, 5]]), position_ids=torch.tensor([[0, 0]]), use_cache=False).logits[0, 1]
        for other in (1, 2)
    )
    if reference.config.model_type == "gpt_oss" and not torch.allclose(first, second, atol=1e-4):
        del batches["packed alike"], batches["packed differently"]
    return batches


def _every_batch(families, ring, ulysses):
    for family in families:
        model, reference = build_pair(family, {"ring": ring, "ulysses": ulysses})
        for name, inputs in _batches(reference).items():
            labels = inputs["input_ids"].clone()
            if (mask := inputs.get("attention_mask")) is not None:
                labels[(mask == 0) | (mask.roll(1, 1) == 0)] = -100
            try:
                check_logits(model, reference, **inputs)
                check_loss(model, reference, labels=labels, **inputs)
            except AssertionError as error:
                raise AssertionError(f"{family}, {name}: {error}") from error


ON_A_RING = [family for family in FAMILIES if family != "gpt_oss"]  # which runs on the other meshes


@pytest.mark.parametrize("family", all_extended_but(ON_A_RING, "llama", "gemma2"))
def test_family_on_a_ring(family):
    run_ranks(2, _every_batch, [family], 2, 1)


@pytest.mark.extended
def test_all_families_with_ulysses():
    run_ranks(2, _every_batch, list(FAMILIES), 1, 2)


@pytest.mark.parametrize(("ring", "ulysses"), [(2, 2), *extended((1, 1), (3, 1))])
def test_other_meshes(ring, ulysses):
    run_ranks(ring * ulysses, _every_batch, ["gpt_oss"], ring, ulysses)


def _759_tokens():
    for family in ("qwen3", "llama"):
        for degrees in ({"ring": 2}, {"ulysses": 2}):
            check_logits(*build_pair(family, degrees), input_ids=tokens(1, 759))


def test_positions_are_global_when_none_are_given():
    run_ranks(2, _759_tokens)


def _dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, reference = build_pair(rope_parameters=rope, max_position_embeddings=8)
    check_logits(model, reference, input_ids=tokens(1, 40))


def test_dynamic_rope_scales_by_the_whole_length():
    run_ranks(2, _dynamic_rope)


def _balancing_loss():
    model, reference = build_pair("gpt_oss", output_router_logits=True, router_aux_loss_coef=1.0)
    for name, inputs in _batches(reference).items():
        if name == "left padding":
            continue  # its first label would be predicted by a padding token
        labels = inputs["input_ids"].masked_fill(inputs.get("attention_mask", torch.ones(1)) == 0, -100)
        check_loss(model, reference, labels=labels, **inputs)


def test_the_routers_balancing_loss_covers_all_tokens():
    run_ranks(2, _balancing_loss)


def _changing_shapes():
    model, reference = build_pair("qwen3", {"ring": 3})
    for rows, length in ((1, 8), (3, 7), (2, 3), (2, 2)):  # the last has fewer tokens than ranks
        ids = tokens(rows, length)
        check_logits(model, reference, input_ids=ids)
        check_loss(model, reference, input_ids=ids, labels=ids)


def test_shapes_may_change_between_calls():
    run_ranks(3, _changing_shapes)
