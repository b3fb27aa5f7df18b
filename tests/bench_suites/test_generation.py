"""The benchmark of generation at a tiny size. Times are never asserted; the cache's bytes are."""

import io
from argparse import Namespace
from contextlib import redirect_stdout

import pytest
import torch

import cp_kernels
from tests.ranks import run_ranks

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
