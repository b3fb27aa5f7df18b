"""Drawn scripts must give the unsharded weights on every rank. Those with a mistake must be refused on every rank.

`--drawn-scripts` sets their number. Script n always is `draw(n, WORLDS[n % len(WORLDS)])`.
"""

import warnings
from unittest import mock

import pytest
import torch.distributed as dist

from cp_kernels.model import tiled_mlp
from tests.drift import by_rank
from tests.model.drawn_scripts import Run, draw
from tests.model.scripts import small_buckets
from tests.ranks import run_ranks
from tests.transformers_models.zoo import assert_close

WORLDS = (2, 4, 2, 2, 4, 2, 2, 4, 2, 3)
_IN_A_LAUNCH = 100


def check_script(script):
    run = Run(script, is_stock=False)
    if script.must_be_refused:
        with pytest.raises(ValueError, match=r"the ranks disagree on|the ranks' weights differ"):
            run.train()
        return
    with small_buckets(), mock.patch.object(tiled_mlp, "_CPU_ROWS", 1):
        results = by_rank(run.train())
    if dist.get_rank() == script.seed % dist.get_world_size():
        stock = Run(script, is_stock=True)
        before, after = stock.weights(), stock.train()
        assert any((new - old).abs().max() > 1e-4 for old, new in zip(before, after, strict=True))
        for rank, weights in enumerate(results):
            for index, (weight, old, new) in enumerate(zip(weights, before, after, strict=True)):
                assert_close(weight - old, new - old, f"parameter {index} on rank {rank}", floor=1e-6)


def check_scripts(seeds):
    warnings.simplefilter("ignore")
    for seed in seeds:
        script = draw(seed, dist.get_world_size())
        try:
            check_script(script)
        except BaseException as error:
            raise AssertionError(f"in {script}") from error


@pytest.mark.timeout(0)
@pytest.mark.parametrize("world", sorted(set(WORLDS)))
def test_a_drawn_script_gives_the_unsharded_weights_or_is_refused(world, pytestconfig):
    seeds = [seed for seed in range(pytestconfig.getoption("drawn_scripts")) if WORLDS[seed % len(WORLDS)] == world]
    if not seeds:
        pytest.skip("so few scripts have none for this number of ranks")
    for start in range(0, len(seeds), _IN_A_LAUNCH):
        run_ranks(world, check_scripts, seeds[start : start + _IN_A_LAUNCH], timeout=900)
