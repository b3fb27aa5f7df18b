"""A model's mesh comes from the profile, and its root check compares that, since its layers compare nothing."""

import pytest
import torch.distributed as dist

import cp_kernels
from cp_kernels.model.state import parallelized_in
from tests.diagnostics.profiles import SHAPE, in_environment, made
from tests.ranks import run_ranks
from tests.transformers_models.zoo import build, check_loss, tokens


def _with_a_profile():
    heads, ids = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 1}, tokens()
    profile = made(2, meshes=[(2, 1, "staged")], shape=SHAPE._replace(head_dim=8, causal=True))
    with in_environment(profile):
        model = cp_kernels.parallelize(build(**heads))
        assert [parallelism.grid.ring for _, parallelism in parallelized_in(model, "")] == [2]
        model.compile(fullgraph=True, backend="eager")
        check_loss(model, build(**heads), input_ids=ids, labels=ids)
    for odd_one in (None, "{}"):
        with (
            in_environment(odd_one if dist.get_rank() else profile),
            pytest.raises(ValueError, match="the ranks disagree on CP_KERNELS_PROFILE"),
        ):
            model(input_ids=ids, labels=ids)


@pytest.mark.extended
def test_a_compiled_model_with_a_profile():
    run_ranks(2, _with_a_profile)
