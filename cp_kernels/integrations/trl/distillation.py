"""The distillation trainers: a group samples one batch, and its student and its teachers score it sharded."""

from collections.abc import Callable
from functools import partial
from typing import Any

from accelerate.utils import set_seed
from torch import Tensor, nn

from cp_kernels.integrations.accelerate.groups import Groups
from cp_kernels.integrations.trl import compat
from cp_kernels.integrations.trl.switch import sharded
from cp_kernels.model.broadcast import broadcast
from cp_kernels.model.hosts import is_instance
from cp_kernels.model.parallelize import unsharded
from cp_kernels.model.state import THREAD, parallelized_in
from cp_kernels.parallel.mesh import Grid
from cp_kernels.patches import Patches
from cp_kernels.runtime.adjoints import sum_gradient, sum_ranks


def check_distillation(trainer: Any) -> None:
    for name in ("use_vllm", "use_teacher_server"):
        if getattr(trainer.args, name, False):
            raise NotImplementedError(f"with {name} each rank would get answers of its own; leave it off")
    compat.check_redirection(trainer)


def distill(trainer: Any, groups: Groups, patches: Patches) -> None:
    def compute_loss(compute: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A group's ranks sample from equal generators, but a GPU's rounding may still part their tokens."""
        return compute(model, broadcast(trainer.model, inputs), *args, **kwargs)

    patches.wrap(trainer, "compute_loss", compute_loss)
    if is_instance(trainer, "trl.experimental.sdft", "SDFTTrainer"):  # its configuration has counted the ranks
        samples = trainer.args.generation_batch_size // groups.size
        if samples % trainer.num_generations:
            raise ValueError(
                f"a group of ranks counts as one process, which leaves {samples} samples for each generation; "
                f"num_generations, {trainer.num_generations}, must divide that"
            )
        patches.set(trainer.args, "generation_batch_size", samples)
    if compat.redirects(trainer):
        set_seed(trainer.args.seed + groups.index)  # it has seeded each process by its index
        grid = parallelized_in(trainer.model, "parallelize")[0][1].layer_grid
        compat.wrap_redirection(trainer, patches, partial(_redirect, grid))


def _redirect(
    grid: Grid,
    stock: Callable[..., Any],
    wrapper: nn.Module,
    model: nn.Module,
    method: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The trainer runs `method` in place of the model's forward, to get its wrapper's hooks. That is no call of ours.

    `method` calls the decoder, which is one.
    """

    def outside_the_call(*args: Any, **kwargs: Any) -> Any:
        outer, THREAD.running.call = THREAD.running.call, None
        try:
            with sharded(model), Patches() as patches:
                if model.training:  # the student, whose method goes on to the loss
                    compat.wrap_divergence(patches, partial(_on_own_tokens, grid))
                return method(*args, **kwargs)
        finally:
            THREAD.running.call = outer

    with unsharded(model):
        return stock(wrapper, model, outside_the_call, *args, **kwargs)


def _on_own_tokens(
    grid: Grid,
    divergence: Callable[..., tuple[Tensor, ...]],
    student: Tensor,
    teacher: Tensor,
    student_head: Tensor,
    teacher_head: Tensor,
    mask: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, ...]:
    """Split the two heads' work. The results are sums over the tokens, since the trainer gives the denominator."""
    if kwargs.get("num_items_in_batch") is None or student.shape[1] < grid.world:
        return divergence(student, teacher, student_head, teacher_head, mask, *args, **kwargs)
    whole = sum_gradient(student, grid, 1 / grid.world) if student.requires_grad else student
    student, teacher, mask = (x[:, grid.rank :: grid.world] for x in (whole, teacher, mask))
    loss, entropy, count = divergence(student, teacher, student_head, teacher_head, mask, *args, **kwargs)
    return sum_ranks(loss, grid), sum_ranks(entropy.detach(), grid), sum_ranks(count, grid)
