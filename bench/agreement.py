"""What it costs that the ranks compare each call, beside a gloo collective and beside the call itself."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

import cp_kernels
from bench import peers
from bench.race import Trial, race
from bench.results import Table
from bench.settings import Settings
from cp_kernels.runtime import attention_op
from cp_kernels.runtime.call_agreement import Comparison

_TOKENS = 16  # a rank


def tables(settings: Settings) -> Iterator[Table]:
    world = dist.get_world_size()
    sharding = cp_kernels.Sharding.contiguous(_TOKENS * world, peers.make_mesh(world, 1, settings.device))
    x = torch.ones(1, _TOKENS, 1, 16)
    attend = partial(cp_kernels.attention, x, x, x, sharding=sharding)
    with mock.patch.object(attention_op, "run", side_effect=attention_op.run) as run:
        attend()
    spec, _ = run.call_args.args
    comparison = Comparison(spec)

    def check_alone() -> bool:
        with comparison.lock:
            return comparison.agree(spec.inputs, "forward")[0] > 0

    def all_gather() -> bool:
        dist.all_gather(gathered := [torch.empty(1) for _ in range(world)], torch.ones(1))
        return bool(gathered[-1])

    def whole_call(switch: str) -> bool:
        os.environ["CP_KERNELS_CHECK"] = switch
        try:
            return bool(attend()[0, 0, 0, 0] > 0.99)
        finally:
            del os.environ["CP_KERNELS_CHECK"]

    entries: dict[str, Callable[[], bool]] = {
        "the check alone": check_alone,
        "one gloo all-gather": all_gather,
        "a call": partial(whole_call, "1"),
        "a call, CP_KERNELS_CHECK=0": partial(whole_call, "0"),
    }
    outcomes = race("check", {name: partial(_trial, run) for name, run in entries.items()}, settings)
    peer = outcomes["one gloo all-gather"]
    rows = [
        outcome.row(f"ring {world}", name, {"us": 1e6 * outcome.seconds, "time / all-gather": outcome.time_over(peer)})
        for name, outcome in outcomes.items()
    ]
    note = f"Ranks on loopback. A call is a forward of one head of {_TOKENS} tokens a rank."
    yield Table(f"host-check-{world}", f"The ranks' comparison of a call, on {world} ranks", rows, [note], plotted="us")


def _trial(run: Callable[[], bool]) -> Trial:
    def check() -> float:
        if not run():
            raise AssertionError("it gave a wrong result")
        return 0

    return Trial(run, check)
