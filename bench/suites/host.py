"""What the host does: Python's time for a call, the ranks' check, the planner's time, and how evenly it shares work."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

import cp_kernels
from bench import agreement, planning, ranks
from bench.problem import BACKWARD, FORWARD, STEP, Problem, Shape, runner
from bench.race import Trial, race
from bench.results import Table
from bench.settings import Settings

_CALL_TOKENS = 16


def run(settings: Settings) -> Iterator[Table]:
    yield _calls(settings)
    on_cpu = replace(settings, device=torch.device("cpu"))
    yield from ranks.on_own_ranks(partial(agreement.tables, on_cpu), settings.ranks or (2,))
    yield from planning.tables(on_cpu)


def _calls(settings: Settings) -> Table:
    sharding = cp_kernels.Sharding.contiguous(_CALL_TOKENS, None)
    rows = []
    for mask in ("full", "causal"):
        problem = Problem(Shape(_CALL_TOKENS, _CALL_TOKENS, 1, 1, mask), settings.attention_dtype, settings.device)
        attend = partial(cp_kernels.attention, sharding=sharding, **problem.shape.options)
        for direction in (FORWARD, BACKWARD, STEP):
            case = f"{mask}, {direction}"
            entries = {
                "cp_kernels": partial(problem.trial, attend, direction),
                "kernel": partial(_bare_kernel, problem, direction),
            }
            outcomes = race(case, entries, settings)
            beyond = {"us beyond the kernel": 1e6 * (outcomes["cp_kernels"].seconds - outcomes["kernel"].seconds)}
            rows += [outcome.row(case, name, {} if name == "kernel" else beyond) for name, outcome in outcomes.items()]
    note = f"One head of {_CALL_TOKENS} tokens, so the time is the host's. kernel: SDPA, with no transposes around it."
    title = "Python's time for a call with a given sharding, on one device"
    return Table("host-call", title, rows, [note], plotted="us beyond the kernel")


def _bare_kernel(problem: Problem, direction: str) -> Trial:
    attend = partial(scaled_dot_product_attention, is_causal=problem.shape.mask == "causal")
    tensors = (problem.query, problem.key, problem.value, problem.dout)
    run = runner(attend, direction, *(x.transpose(1, 2) for x in tensors))
    return Trial(run, lambda: problem.check([x.transpose(1, 2) for x in run()]))
