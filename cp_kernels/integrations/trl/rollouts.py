"""GRPO and RLOO: each rank keeps its own rollouts, and the group runs the ranks' batches one after another.

Holding all batches' activations at once would save nothing. So they first run without gradients, and the trainer's
own loss and backward run on each rank's scores, as under plain DDP. Then each batch runs again, and goes backward from
its owner's gradients. The gathers' adjoints make the group's gradients add up to those of its batches.
"""

import io
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.parallel import DistributedDataParallel

from cp_kernels.integrations.trl import compat, models_of
from cp_kernels.integrations.trl.switch import set_active, sharded
from cp_kernels.model.hosts import Settings
from cp_kernels.model.inputs import digest
from cp_kernels.model.parallelize import apply_to_groups
from cp_kernels.model.state import parallelized_in
from cp_kernels.parallel import transport
from cp_kernels.patches import Patches
from cp_kernels.peers.agreement import require_agreement

_IN_STEP = "Every rank must score as many batches, with the same loss"


def shard_scoring(trainer: Any, settings: Settings, patches: Patches) -> None:
    compat.check_private_api(trainer)
    if "lomo" in trainer.args.optim:
        raise NotImplementedError("LOMO steps inside one backward, and here a step has one for each rank; use another")
    for name in ("use_transformers_continuous_batching", "use_transformers_paged"):
        if getattr(trainer.args, name, False):
            raise NotImplementedError(f'{name} needs a paged attention, which "cp_triton" is not; leave it off')
    for model in models_of(trainer):
        apply_to_groups(model, settings)
        set_active(model, False)  # generation, rewards and callbacks run on each rank's own inputs
    scorer = _Scorer(trainer)
    compat.route_scoring(trainer, patches, scorer.score)
    patches.wrap(trainer, "training_step", scorer.training_step)


@dataclass
class _Round:
    """One call of the model on each rank of the group."""

    model: nn.Module
    batches: list[dict[str, Any]]  # each rank's inputs and seed
    scores: dict[str, Tensor]  # this rank's, as leaves


class _Weighted(torch.autograd.Function):
    """A scalar whose gradients are the given ones. Its value is not computed, since a padding's score may be NaN."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *scores: Tensor) -> Tensor:
        ctx.gradients = gradients
        return scores[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient * scale for gradient in ctx.gradients)


def _plain_backward(loss: Tensor, is_last: bool) -> None:
    loss.backward()


class _EngineBackward:
    """DeepSpeed scales, reduces and steps inside the accelerator's backward. So that waits for the batches.

    Until `patches` are undone, the trainer's own backward only reaches the scores.
    """

    def __init__(self, accelerator: Any, patches: Patches) -> None:
        self._accelerator, self._options = accelerator, dict[str, Any]()
        patches.set(accelerator, "backward", self._to_scores)

    def _to_scores(self, loss: Tensor, **options: Any) -> None:
        self._options = options
        loss.backward()

    def __call__(self, loss: Tensor, is_last: bool) -> None:
        steps = is_last and self._accelerator.sync_gradients
        self._accelerator.deepspeed_engine_wrapped.backward(loss, sync_gradients=steps, **self._options)


class _Scorer:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.grid = parallelized_in(trainer.model, "parallelize")[0][1].grid
        self.device = trainer.accelerator.device
        self.rounds: list[_Round] | None = None  # those of the step in progress that wait for their backward
        self.calls = 0

    def score(self, model: nn.Module, **inputs: Any) -> Any:
        """Return what `model(**inputs)` does, for this rank's inputs."""
        if torch.is_grad_enabled() and self.rounds is None:
            raise RuntimeError("this trainer's loss reaches its model only inside training_step; call that instead")
        self.calls += 1
        seed = digest((self.trainer.args.seed, self.trainer.state.global_step, self.calls, dist.get_rank()))
        batches = self._exchange({"inputs": inputs, "seed": seed})
        with torch.no_grad(), sharded(model):
            own = [self._run(model, batch) for batch in batches][self.grid.rank]
        if self.rounds is None or not torch.is_grad_enabled():
            return own
        scores = {name: x.detach().requires_grad_() for name, x in own.items() if x.is_floating_point()}
        self.rounds.append(_Round(model, batches, scores))
        return type(own)(**{**own, **scores})

    def training_step(self, step: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        rounds = self.rounds = []
        backward: Callable[[Tensor, bool], None] = _plain_backward
        try:
            with Patches() as patches:
                if self.trainer.is_deepspeed_enabled:
                    backward = _EngineBackward(self.trainer.accelerator, patches)
                loss = step(*args, **kwargs)
        finally:
            self.rounds = None
        for each in rounds:
            self._backward(each, backward, last=each is rounds[-1])
        return loss

    def _backward(self, round: _Round, backward: Callable[[Tensor, bool], None], last: bool) -> None:
        grads = {name: x.grad for name, x in round.scores.items() if x.grad is not None}
        require_agreement(self.grid, {"the scores that the loss uses": list(grads)}, _IN_STEP)
        for rank, batch in enumerate(round.batches):
            # DDP reduces once, after the last batch. FSDP2 and DeepSpeed keep their gradients sharded.
            reduces = last and batch is round.batches[-1]
            defers = not reduces and isinstance(round.model, DistributedDataParallel)
            with sharded(round.model), round.model.no_sync() if defers else nullcontext():  # type: ignore[operator]
                with self.trainer.accelerator.autocast():
                    output = self._run(round.model, batch)
                weights = grads if rank == self.grid.rank else {name: torch.zeros_like(output[name]) for name in grads}
                backward(_Weighted.apply(list(weights.values()), *(output[name] for name in weights)), reduces)

    def _run(self, model: nn.Module, batch: dict[str, Any]) -> Any:
        """Return the model's output. Both runs of a batch draw the same dropout, and leave the generators unmoved."""
        on_cpu = self.device.type == "cpu"
        with torch.random.fork_rng([] if on_cpu else [self.device], device_type=self.device.type):
            torch.default_generator.manual_seed(batch["seed"])
            if not on_cpu:
                torch.get_device_module(self.device).manual_seed(batch["seed"])
            return model(**batch["inputs"])

    def _exchange(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        torch.save(batch, buffer := io.BytesIO())
        data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        sizes = [
            size
            for size, _ in require_agreement(self.grid, {"call": "an exchange of batches"}, _IN_STEP, (len(data), 0))
        ]
        rows = transport.all_gather(pad(data, (0, max(sizes) - len(data))), self.grid)
        files = [io.BytesIO(row[:size].numpy().tobytes()) for row, size in zip(rows, sizes, strict=True)]
        return send_to_device([torch.load(file, "cpu", weights_only=True) for file in files], self.device)
