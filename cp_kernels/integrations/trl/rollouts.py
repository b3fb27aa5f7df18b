"""GRPO and RLOO: each rank keeps its own rollouts, and the group runs each rank's batch in turn.

Holding all turns' activations at once would save nothing. So the turns first run without gradients, and the trainer's
own loss and backward run on each rank's scores, as under plain DDP. Then each turn runs again, and goes backward from
its owner's gradients. The gathers' adjoints make the group's gradients add up to those of its batches.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.functional import pad

from cp_kernels.integrations.trl import compat, models_of
from cp_kernels.model.hosts import Settings
from cp_kernels.model.inputs import digest
from cp_kernels.model.parallelize import apply_to_groups
from cp_kernels.model.state import parallelized_in
from cp_kernels.parallel import transport
from cp_kernels.patches import Patches
from cp_kernels.peers.agreement import require_agreement

_IN_STEP = "Every rank must score as many batches, with the same loss"


def take_turns(trainer: Any, settings: Settings, patches: Patches) -> None:
    compat.check_private_api(trainer)
    if "lomo" in trainer.args.optim:
        raise NotImplementedError("LOMO steps inside one backward, and here a step has one for each rank; use another")
    for name in ("use_transformers_continuous_batching", "use_transformers_paged"):
        if getattr(trainer.args, name, False):
            raise NotImplementedError(f'{name} needs a paged attention, which "cp_triton" is not; leave it off')
    for model in models_of(trainer):
        apply_to_groups(model, settings)
        _set_active(model, False)  # generation, rewards and callbacks run on each rank's own inputs
    turns = _Turns(trainer)
    compat.route_scoring(trainer, patches, turns.score)
    patches.wrap(trainer, "training_step", turns.training_step)


@dataclass
class _Round:
    """One call of the model on each rank of the group."""

    model: nn.Module
    turns: list[dict[str, Any]]  # each rank's inputs and seed
    scores: dict[str, Tensor]  # this rank's, as leaves


class _Turns:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.grid = parallelized_in(trainer.model, "parallelize")[0][1].grid
        self.device = trainer.accelerator.device
        self.rounds: list[_Round] | None = None  # those of the step in progress that wait for their backward
        self.calls = 0

    def score(self, model: nn.Module, **inputs: Any) -> Any:
        """What `model(**inputs)` returns."""
        if torch.is_grad_enabled() and self.rounds is None:
            raise RuntimeError("this trainer's loss reaches its model only inside training_step; call that instead")
        self.calls += 1
        seed = digest((self.trainer.args.seed, self.trainer.state.global_step, self.calls, dist.get_rank()))
        turns = self._exchange({"inputs": inputs, "seed": seed})
        with torch.no_grad(), _sharded(model):
            own = [self._run(model, turn) for turn in turns][self.grid.rank]
        if self.rounds is None or not torch.is_grad_enabled():
            return own
        scores = {name: x.detach().requires_grad_() for name, x in own.items() if x.is_floating_point()}
        self.rounds.append(_Round(model, turns, scores))
        return type(own)(**{**own, **scores})

    def training_step(self, step: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        rounds = self.rounds = []
        try:
            loss = step(*args, **kwargs)
        finally:
            self.rounds = None
        for each in rounds:
            self._backward(each, last=each is rounds[-1])
        return loss

    def _backward(self, round: _Round, last: bool) -> None:
        grads = {name: x.grad for name, x in round.scores.items() if x.grad is not None}
        require_agreement(self.grid, {"the scores that the loss uses": list(grads)}, _IN_STEP)
        for rank, turn in enumerate(round.turns):
            # DDP reduces once, after the last turn. FSDP2 has no `no_sync`, and keeps its gradients sharded.
            reduces = last and turn is round.turns[-1]
            with _sharded(round.model), nullcontext() if reduces else getattr(round.model, "no_sync", nullcontext)():
                with self.trainer.accelerator.autocast():
                    output = self._run(round.model, turn)
                scores = [output[name] for name in grads]
                own = rank == self.grid.rank
                torch.autograd.backward(scores, list(grads.values()) if own else [torch.zeros_like(x) for x in scores])

    def _run(self, model: nn.Module, turn: dict[str, Any]) -> Any:
        """Both runs of a turn draw the same dropout, and neither moves the generators that sample rollouts."""
        on_cpu = self.device.type == "cpu"
        with torch.random.fork_rng([] if on_cpu else [self.device], device_type=self.device.type):
            torch.default_generator.manual_seed(turn["seed"])
            if not on_cpu:
                torch.get_device_module(self.device).manual_seed(turn["seed"])
            return model(**turn["inputs"])

    def _exchange(self, turn: dict[str, Any]) -> list[dict[str, Any]]:
        torch.save(turn, buffer := io.BytesIO())
        data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        sizes = [size for size, _ in require_agreement(self.grid, {"call": "a turn"}, _IN_STEP, (len(data), 0))]
        rows = transport.all_gather(pad(data, (0, max(sizes) - len(data))), self.grid)
        files = [io.BytesIO(row[:size].numpy().tobytes()) for row, size in zip(rows, sizes, strict=True)]
        return send_to_device([torch.load(file, "cpu", weights_only=True) for file in files], self.device)


def _set_active(model: nn.Module, active: bool) -> None:
    for _, parallelism in parallelized_in(model, "parallelize"):
        parallelism.transient.unsharded += -1 if active else 1


@contextmanager
def _sharded(model: nn.Module) -> Iterator[None]:
    _set_active(model, True)
    try:
        yield
    finally:
        _set_active(model, False)
