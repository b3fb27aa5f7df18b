"""The root reads the padding once, and the layers mask only the keys near it."""

import pytest
import torch

import cp_kernels
from tests.blocks.stand_ins import standing_in
from tests.blocks.test_padding import masked_pairs, valid_between
from tests.ranks import run_ranks
from tests.transformers_models.zoo import assert_close, build, build_pair, check_logits, tokens

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
RIGHT, LEFT = valid_between(512, (0, 401), (0, 3)).long(), valid_between(512, (3, 512), (300, 512)).long()


def _share_and_results():
    ids = tokens(2, 512)
    for degrees in ({"ring": 2}, {"ulysses": 2}):
        model, reference = build_pair(parallel=degrees, **SMALL)
        for mask in (RIGHT, LEFT):
            check_logits(model, reference, input_ids=ids, attention_mask=mask)
        assert_close(*(each(ids, attention_mask=RIGHT).logits for each in (model, reference)), "padded rows too")

        model = cp_kernels.parallelize(build(**SMALL).bfloat16(), block="cudnn", **degrees)
        for mask in (RIGHT, LEFT):
            with standing_in("cudnn") as calls:
                model(ids, attention_mask=mask, labels=ids).loss.backward()
            assert 0 < masked_pairs(calls) <= 0.12 * 2 * 2 * 512 * 513 / 2


def test_padding_on_either_side_masks_few_pairs():
    run_ranks(2, _share_and_results)


def _compiled():
    model, reference = build_pair(parallel={"ring": 2, "block": "native"}, **SMALL)
    model.compile(fullgraph=True, backend="aot_eager")
    check_logits(model, reference, input_ids=tokens(2, 512), attention_mask=RIGHT)
    with torch.compiler.set_stance("fail_on_recompile"), standing_in("efficient") as calls:
        check_logits(model, reference, input_ids=tokens(2, 512), attention_mask=LEFT)
    assert 0 < masked_pairs(calls) <= 0.12 * 2 * 2 * 512 * 513 / 2


@pytest.mark.extended
def test_other_padding_does_not_recompile():
    run_ranks(2, _compiled)
