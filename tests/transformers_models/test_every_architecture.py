"""Every language model type in the installed transformers is exact, refused, or cannot be built tiny."""

import copy

import pytest

import cp_kernels
from cp_kernels.model.state import parallelism_of
from tests.marks import sampled
from tests.ranks import run_ranks
from tests.transformers_models.survey import TYPES, survey
from tests.transformers_models.verdicts import VERSION, verdict_on
from tests.transformers_models.zoo import build, check_logits, tokens, transformers

_PARTS = 6  # each has every sixth type, and CI runs the first


@pytest.mark.parametrize("part", sampled(range(_PARTS), in_extended=[0]))
@pytest.mark.parametrize("kind", TYPES)
def test_each_type_is_as_listed(kind, part):
    verdicts = run_ranks(2, survey, kind, TYPES[kind][part::_PARTS], timeout=900)[0]
    assert {name: why for name, (verdict, why) in verdicts.items() if verdict == "WRONG"} == {}
    if transformers.__version__.startswith(f"{VERSION}."):
        assert {name: found for name, found in verdicts.items() if found[0] != verdict_on(kind, name)} == {}


def _unlisted():
    reference = build()
    reference.config.model_type = "unheard_of"
    model = cp_kernels.parallelize(copy.deepcopy(reference))
    check_logits(model, reference, input_ids=tokens())
    assert not parallelism_of(model).transient.is_stock
    assert parallelism_of(cp_kernels.parallelize(build())).transient.is_stock


def test_a_type_that_is_not_listed_runs_on_sharded_tensors():
    run_ranks(2, _unlisted)
