"""Every language model type in the installed transformers is exact, refused, or cannot be built tiny."""

import re
import warnings
from pathlib import Path

import pytest

import cp_kernels
from cp_kernels.integrations.transformers import surveyed
from tests.ranks import run_ranks
from tests.transformers_models.survey import EXACT, NOT_BUILDABLE, REFUSED, TYPES, survey
from tests.transformers_models.zoo import build, transformers

_SHARE = 35  # types in a test
_PARTS = [(kind, first) for kind, names in TYPES.items() for first in range(0, len(names), _SHARE)]


@pytest.mark.extended
@pytest.mark.parametrize(("kind", "first"), _PARTS)
def test_each_type_is_as_listed(kind, first):
    verdicts = run_ranks(2, survey, kind, TYPES[kind][first : first + _SHARE], timeout=900)[0]
    assert {name: why for name, (verdict, why) in verdicts.items() if verdict == "WRONG"} == {}
    if transformers.__version__.startswith(f"{surveyed.VERSION}."):
        assert {name: found for name, found in verdicts.items() if name not in surveyed.types(kind, found[0])} == {}


def test_the_docs_quote_the_list():
    manual = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text()
    for kind in TYPES:
        counts = [len(surveyed.types(kind, verdict)) for verdict in (EXACT, REFUSED, NOT_BUILDABLE)]
        assert re.search(rf"\| {kind}[^|]* \| {' [|] '.join(map(str, counts))} \|", manual, re.IGNORECASE), kind
    assert len(surveyed.types("causal", EXACT)) >= 135 and len(surveyed.types("image-text", EXACT)) >= 40


class _Custom(transformers.LlamaForCausalLM):
    pass


def _unlisted():
    renamed = build()
    renamed.config.model_type = "unheard_of"
    for model in (_Custom(build().config), renamed):
        with pytest.warns(UserWarning, match=r"not among the models.*cp_kernels\.verify") as caught:
            cp_kernels.parallelize(model)
            cp_kernels.parallelize(model, ring=2)
        assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not among the models")
        cp_kernels.parallelize(build())
        cp_kernels.parallelize(build(auto=transformers.AutoModelForSequenceClassification))


def test_a_model_that_is_not_listed_warns_once():
    run_ranks(2, _unlisted)
