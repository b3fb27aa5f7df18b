"""With no degrees given, each call takes the mesh that suits its mask."""

import pytest
import torch

from bench.suites import meshes
from cp_kernels.model.state import parallelism_of
from tests.ranks import run_ranks
from tests.traffic import recording
from tests.transformers_models.compare import compare_step
from tests.transformers_models.zoo import build_pair, packed_positions, tokens


def _alternate(kv_heads, degrees):
    """Return whether each step used Ulysses."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": kv_heads}
    model, reference = build_pair(parallel={"schedule": "auto"}, num_hidden_layers=1, **heads)
    assert (parallelism_of(model).grid.ring, parallelism_of(model).grid.ulysses) == degrees
    model.gradient_checkpointing_enable()
    used = []
    for lengths in ([9] * 7, [63], [9] * 7):
        with recording() as queue:
            compare_step(model, reference, input_ids=tokens(1, 63), position_ids=packed_positions(lengths))
        used.append(any(getattr(entry, "kind", "") == "all_to_all" for entry in queue))
    with pytest.raises(ValueError, match="position_ids"):  # the check comes before the choice
        model(tokens(1, 63), position_ids=packed_positions([9] * 7 if torch.distributed.get_rank() else [63]))
    return used


def test_short_documents_take_a_ring_and_a_long_one_ulysses():
    assert run_ranks(4, _alternate, 8, (1, 4)) == [[False, True, False]] * 4


@pytest.mark.extended
def test_in_place_of_a_mesh_of_two_dims():
    assert not any(used[0] or used[2] for used in run_ranks(4, _alternate, 2, (2, 2)))


def _ratios():
    (table,) = meshes.tables(150, 8)
    return [row.values[meshes.RATIO] for row in table.rows if row.contender == "no degrees"]


@pytest.mark.extended
def test_it_sends_about_as_little_as_the_better_fixed_mesh():
    ratios, *_ = run_ranks(4, _ratios)
    assert len(ratios) == 4 and max(ratios) <= 1.25
