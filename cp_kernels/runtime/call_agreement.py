"""The ranks' comparison before each pass, which also gives them one seed for dropout."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import takewhile

from cp_kernels.parallel.network import has_peers
from cp_kernels.parallel.runner import Inputs
from cp_kernels.peers import agreement, differences
from cp_kernels.peers.agreement import Claim
from cp_kernels.peers.checksums import Pending, checksum
from cp_kernels.peers.state import Peers, peers_of
from cp_kernels.runtime import facts
from cp_kernels.runtime.kernel_choice import choose_kernels
from cp_kernels.runtime.padding import asks_for_padding
from cp_kernels.runtime.spec import Spec


class Comparison:
    """For the passes of calls of one spec. Hold `lock` from `agree` to a pass's end, and then call the `listeners`."""

    def __init__(self, spec: Spec) -> None:
        self._settings, self._seed, self._grid = spec[1:], _own_seed(spec), spec.placement.grid
        self._peers = peers_of(self._grid) if has_peers(self._grid) else None
        self._is_enabled = self._peers is not None and agreement.is_enabled()
        self._blocks = spec.mask.states if self._is_enabled else None
        self._claims: dict[tuple[str, str], Claim | None] = {}  # by direction and layer
        self.lock: AbstractContextManager[object] = nullcontext() if self._peers is None else self._peers.lock
        self.listeners: Sequence[Callable[[], None]] = () if self._peers is None else self._peers.listeners

    def agree(self, inputs: Inputs, direction: str, forward_number: int = 0) -> tuple[int, int, bool]:
        """Raise on every rank unless all are about to run this pass, and can.

        Args:
            forward_number: That of the forward whose runner this backward keeps, or 0.

        Returns:
            The pass's number, which is the same on all ranks, or 0 if they did not meet; the first rank's seed; and
            whether some rank runs this backward on its forward's runner.
        """
        if (peers := self._peers) is None:
            return 0, self._seed, False
        name = direction, peers.layer if direction == "forward" and not self._grid.checked else ""
        if name not in self._claims:
            self._claims[name] = self._claim(peers, Spec(inputs, *self._settings), *name)
        if (claim := self._claims[name]) is None:
            return 0, self._seed, False
        new = [Pending(checksum(self._blocks))] if self._blocks is not None and direction == "forward" else []
        own = forward_number, self._seed, *map(_if_arrived, (peers.chosen_blocks + new)[:2])
        numbers, seeds, *checksums = zip(*agreement.compare(peers, claim, own), strict=True)
        if checksums:
            peers.chosen_blocks += new
            _require_same_blocks(peers, checksums)
        if len(set(numbers) - {0}) > 1:
            calls = differences.by_holder(f"call {number}" for number in numbers)
            message = f"the ranks disagree on which forward this is the backward of ({calls}). {facts.REMEDY}"
            raise agreement.refusal(self._grid, message)
        return peers.comparisons, seeds[0], any(numbers)

    def _claim(self, peers: Peers, spec: Spec, direction: str, layer: str) -> Claim | None:
        if self._is_enabled and self._grid.checked:
            try:
                choose_kernels(*spec[:3], spec.training)  # the one refusal that is a rank's own
            except Exception as error:
                agreement.report_failure(self._grid, error)
                raise
            return Claim(_facts(spec, direction), facts.REMEDY)
        if self._is_enabled and peers.channel is not None:  # a model's layer
            return Claim({**_facts(spec, direction), "the layer": layer}, agreement.IN_STEP)
        if spec.drawn_seed is not None or asks_for_padding(spec):
            return Claim({differences.CALL: f"attention's {direction}", "the layer": layer}, agreement.IN_STEP)
        return None


def _if_arrived(pending: Pending) -> int:
    """Return the checksum, or 0 if the device has yet to compute it."""
    return 0 if (value := pending.peek()) is None else int(value) or 1


def _require_same_blocks(peers: Peers, checksums: Sequence[Sequence[int]]) -> None:
    """Compare the oldest of `peers.chosen_blocks`, as far as all ranks have them. On a GPU that is in a later pass."""
    for by_rank in takewhile(all, checksums):
        del peers.chosen_blocks[0]
        if ranks := [rank for rank, each in enumerate(by_rank) if each != by_rank[0]]:
            peers.chosen_blocks.clear()
            raise agreement.refusal(
                peers.grid,
                f"the ranks disagree on the mask's blocks (ranks {ranks} against rank 0), in this call or, on a GPU, "
                "in one just before it. Every rank must pass the same matrix, for the whole sequence and all heads",
            )


def _own_seed(spec: Spec) -> int:
    return (spec.options.dropout_seed or 0) if spec.drawn_seed is None else int(spec.drawn_seed)


def _facts(spec: Spec, direction: str) -> dict[str, object]:
    inputs, mask, options, placement, training, *_ = spec
    shared = facts.attention_facts(direction, inputs, mask, options, training)
    return shared | facts.sharding_facts(placement.grid, placement.query_layout, placement.key_layout)
