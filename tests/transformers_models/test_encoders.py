"""Encoders with their heads."""

import pytest
import torch

import cp_kernels
from cp_kernels.integrations.transformers import architecture
from tests.ranks import make_mesh, run_ranks
from tests.transformers_models.compare import compare_gradients, compare_outputs, compare_step, padding
from tests.transformers_models.tiny import preload, text_inputs, tiny_pair
from tests.transformers_models.zoo import packed_positions, project, transformers

ENCODERS = ["modernbert", "bert", "xlm-roberta"]
preload(*ENCODERS)
IDS, VALID = text_inputs()["input_ids"], padding(29, right=13)
HEADS = {
    transformers.AutoModelForMaskedLM: {"labels": IDS.masked_fill(IDS % 3 != 0, -100)},
    transformers.AutoModelForSequenceClassification: {"labels": torch.tensor([1, 0])},
    transformers.AutoModelForTokenClassification: {"labels": (IDS % 2).masked_fill(VALID == 0, -100)},
    transformers.AutoModelForQuestionAnswering: dict.fromkeys(
        ["start_positions", "end_positions"], torch.tensor([20, 3])
    ),
}


def _heads(ring, ulysses):
    parallel, seen = {"mesh": make_mesh(ring, ulysses)}, set()
    for model_type in ENCODERS:
        for auto, labels in HEADS.items():
            model, reference = tiny_pair(model_type, auto, parallel)
            reference.set_attn_implementation("sdpa")  # as ours, it gives zeros where a window has only padding
            architecture.layers(model)[0].register_forward_hook(
                lambda _, __, x: seen.add((x[0] if isinstance(x, tuple) else x).local.shape[1])
            )
            losses = [each(IDS * VALID, attention_mask=VALID, **labels).loss for each in (model, reference)]
            compare_outputs(*losses, "the losses")
            sum(losses).backward()
            compare_gradients(model, reference)
    assert max(seen) <= 29 // (ring * ulysses) + 1


@pytest.mark.parametrize(("ring", "ulysses"), [pytest.param(3, 1, marks=pytest.mark.slow), (1, 2)])
def test_each_encoder_with_each_head(ring, ulysses):
    run_ranks(ring * ulysses, _heads, ring, ulysses)


def _outputs():
    model, reference = tiny_pair("bert", transformers.AutoModel)
    inputs = {"input_ids": IDS, "token_type_ids": IDS % 2, "output_hidden_states": True}
    outputs = [each(**inputs) for each in (model, reference)]
    results = [(each.last_hidden_state, each.pooler_output, *each.hidden_states) for each in outputs]
    for result, right in zip(*results, strict=True):
        compare_outputs(result, right, "the outputs")
    sum(project(x) for each in results for x in each).backward()
    compare_gradients(model, reference)
    assert cp_kernels.verify(model, input_ids=IDS[:, :1]).ok  # fewer tokens than ranks

    model, reference = tiny_pair("modernbert", "masked", {"ring": 2, "grad_reduction": "sum"})
    model.train().gradient_checkpointing_enable()
    compare_step(model, reference.train(), input_ids=IDS, attention_mask=padding(29, left=9))
    with pytest.raises(ValueError, match=r"must be \(batch, tokens\)"):
        model(IDS, attention_mask=torch.ones(2, 1, 29, 29))


def test_the_pooler_hidden_states_and_checkpointing():
    run_ranks(2, _outputs)


def _boundaries():
    model, reference = tiny_pair("modernbert", "masked")
    for rows in ([[9, 20]], [[9, 20], [25, 4]]):
        ids, sizes = IDS[: len(rows)], [size for row in rows for size in row]
        ends = torch.tensor([0, *sizes]).cumsum(0).int()
        logits = model(ids, position_ids=packed_positions(*rows), cu_seq_lens_q=ends, cu_seq_lens_k=ends).logits
        alone = torch.cat([reference(part[None]).logits[0] for part in ids.flatten().split(sizes)])
        compare_outputs(logits.flatten(0, 1), alone, "the packed logits")


def test_documents_that_the_model_leaves_to_flash_attention_are_kept_apart():
    run_ranks(2, _boundaries)
