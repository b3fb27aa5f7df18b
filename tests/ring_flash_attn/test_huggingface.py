"""A model of transformers on shards that the user cuts, with no flash-attn installed."""

from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

import cp_kernels
from cp_kernels.ring_flash_attn import substitute_hf_flash_attn, update_ring_flash_attn_params, use_ring_attn
from tests.ranks import run_ranks
from tests.transformers_models.zoo import assert_close, assert_same_gradients, build, packed_positions, tokens


def _compare(family, ends, valid):
    model, reference = build(family, attn_implementation="flash_attention_2"), build(family)
    ids, own = tokens(1, ends[-1]), slice(10 * dist.get_rank(), 10 * dist.get_rank() + 10)
    is_valid = torch.arange(ends[-1])[None] >= ends[-1] - valid
    inputs = {"input_ids": ids, "attention_mask": is_valid}
    inputs["position_ids"] = packed_positions([stop - start for start, stop in pairwise(ends)])
    documents = [{name: x[:, start:stop] for name, x in inputs.items()} for start, stop in pairwise(ends)]
    right = torch.cat([reference(**document).logits for document in documents], dim=1) * is_valid[..., None]

    update_ring_flash_attn_params(torch.tensor(ends, dtype=torch.int32), dist.group.WORLD)
    logits = model(**{name: x[:, own] for name, x in inputs.items()}).logits * is_valid[:, own, None]
    assert_close(logits, right[:, own], family)
    logits.square().sum().backward()
    right.square().sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    assert_same_gradients(model, reference)


def _other_attention():
    """The documents have 20 tokens, so a shard has 10."""
    for implementation in ("sdpa", "eager"):
        with pytest.raises(ValueError, match=f'{implementation}.*only this rank.*"flash_attention_2"'):
            build(attn_implementation=implementation)(tokens(1, 10))
    result = cp_kernels.parallelize(build(), ring=2)(tokens(1, 20)).logits
    assert_close(result, build()(tokens(1, 20)).logits)
    use_ring_attn(False)
    assert_close(build()(tokens(1, 20)[:, :10]).logits, result[:, :10])
    use_ring_attn(True)


def _substituted():
    substitute_hf_flash_attn(dist.group.WORLD, heads_k_stride=1)
    with pytest.raises(RuntimeError, match="call update_ring_flash_attn_params"):
        build(attn_implementation="flash_attention_2")(tokens(1, 10))
    _compare("llama", [0, 3, 17, 20], valid=20)
    _compare("gemma2", [0, 20], valid=17)  # a window, a softcap, and padding on one rank alone
    _other_attention()

    model = build(attn_implementation="flash_attention_2")
    model.model.layers[0].self_attn.is_causal = False
    with pytest.raises(NotImplementedError, match="only causal attention"):
        model(tokens(1, 10))


def test_it_equals_each_document_alone():
    run_ranks(2, _substituted)
