"""The ranks' comparison before each pass, which also gives them one seed for dropout."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from cp_kernels.parallel.mesh import Grid
from cp_kernels.parallel.network import has_peers
from cp_kernels.peers import agreement, differences
from cp_kernels.peers.state import peers_of
from cp_kernels.runtime import facts
from cp_kernels.runtime.kernel_choice import choose_kernels
from cp_kernels.runtime.padding import asks_for_padding
from cp_kernels.runtime.spec import Spec


class Agreed(NamedTuple):
    number: int  # of the pass, the same on all ranks; 0 if they did not meet
    seed: int  # for dropout: the first rank's
    keeps_a_plan: bool = False  # whether some rank runs this backward on its forward's plan


_ALONE = nullcontext(Agreed(0, 0))


def agreed(spec: Spec, direction: str, forward_number: int = 0) -> AbstractContextManager[Agreed]:
    """Raise on every rank unless all are about to run this pass, and can. Run it inside.

    A backward that keeps its forward's plan passes that forward's number.
    """
    if (spec.placement.ring_group or spec.placement.ulysses_group) and has_peers(grid := spec.placement.grid):
        return _agreed(spec, grid, direction, forward_number)
    return nullcontext(Agreed(0, _own_seed(spec))) if spec.options.dropout else _ALONE


def _own_seed(spec: Spec) -> int:
    return (spec.options.dropout_seed or 0) if spec.drawn_seed is None else int(spec.drawn_seed)


@contextmanager
def _agreed(spec: Spec, grid: Grid, direction: str, forward_number: int) -> Iterator[Agreed]:
    peers, own = peers_of(grid), (forward_number, _own_seed(spec))
    with peers.lock:
        if agreement.checks(grid):
            by_rank = agreement.require_agreement(grid, _facts(spec, grid, direction), facts.REMEDY, own)
        elif agreement.keeps_step(peers) or spec.drawn_seed is not None or asks_for_padding(spec):
            call = {differences.CALL: f"attention's {direction}", "the layer": peers.layer * (direction == "forward")}
            by_rank = agreement.require_agreement(grid, call, agreement.IN_STEP, own)
        else:
            by_rank = [[0, own[1]]]
        numbers, seeds = zip(*by_rank, strict=True)
        if len(set(numbers) - {0}) > 1:
            calls = differences.by_holder(f"call {number}" for number in numbers)
            message = f"the ranks disagree on which forward this is the backward of ({calls}). {facts.REMEDY}"
            raise agreement.refusal(grid, message)
        yield Agreed(peers.comparisons if len(by_rank) > 1 else 0, seeds[0], any(numbers))
        for listener in peers.listeners:
            listener()


def _facts(spec: Spec, grid: Grid, direction: str) -> dict[str, object]:
    inputs, mask, options, placement, training, *_ = spec
    try:
        choose_kernels(inputs, mask, options, training)  # the one refusal that is a rank's own
    except Exception as error:
        agreement.report_failure(grid, error)
        raise
    shared = facts.attention_facts(direction, inputs, mask, options, training)
    return shared | facts.sharding_facts(grid, placement.query_layout, placement.key_layout)
