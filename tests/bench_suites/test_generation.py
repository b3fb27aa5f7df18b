"""The benchmark of generation at a tiny size. Times are never asserted; the cache's bytes are."""

import io
from argparse import Namespace
from contextlib import redirect_stdout

import pytest
import torch
import torch.distributed as dist

import cp_kernels
from tests.ranks import run_ranks
from tests.transformers_models.zoo import build, tokens

generation = pytest.importorskip("bench.generation")


def _rows():
    model = generation.build_model(Namespace(tokens=64, layers=1, heads=4, head_dim=8), torch.float32)
    with redirect_stdout(io.StringIO()) as printed:
        generation.compare(cp_kernels.parallelize(model, shard_generation=True), torch.arange(64)[None], 1)
    return printed.getvalue().splitlines()[1:]


def test_two_ranks_keep_half_of_the_cache_each():
    first, second = run_ranks(2, _rows)
    assert [row.split()[-1] for row in first] == ["1.00x", "0.50x"]
    assert second == []


def _counts(degrees):
    model = build(num_attention_heads=4, num_key_value_heads=2, head_dim=128).eval()
    prompt = tokens(1, 1024 * dist.get_world_size())
    return generation.count_steps(cp_kernels.parallelize(model, **degrees), prompt)


@pytest.mark.parametrize(
    ("world", "degrees"), [(2, {"ring": 2}), pytest.param(4, {"ring": 2, "ulysses": 2}, marks=pytest.mark.slow)]
)
def test_a_step_reads_the_cache_once_and_does_not_copy_it(world, degrees):
    for made, read, collectives in run_ranks(world, _counts, degrees):
        assert made <= 0.2 and 1 <= read <= 1.1
        assert round(collectives) == 2  # one for each layer
