"""`position_ids` that count up from 0 are a plain causal call, which gets the fastest kernels."""

from unittest import mock

from cp_kernels.blocks import registry
from tests.choices import preparing_anew
from tests.ranks import run_ranks
from tests.transformers_models.compare import compare_step
from tests.transformers_models.tiny import preload, text_inputs, tiny_pair
from tests.transformers_models.zoo import packed_positions

preload("llama")


def _kinds_of_call():
    model, reference = tiny_pair("llama")
    for rows, has_documents in ((([29],), False), (([29], [29]), False), (([29], [20, 9]), True)):
        with preparing_anew(), mock.patch.object(registry, "choose", wraps=registry.choose) as choose:
            compare_step(model, reference, **text_inputs(29), position_ids=packed_positions(*rows))
        assert {(call.args[1].causal, call.args[1].documents) for call in choose.call_args_list} == {
            (True, has_documents)
        }


def test_positions_from_zero_are_no_documents():
    run_ranks(2, _kinds_of_call)
