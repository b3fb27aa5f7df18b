"""transformers' Trainer: the run is the stock one on as many processes as there are context-parallel groups."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from transformers import Trainer, TrainingArguments

from cp_kernels.integrations import trl
from cp_kernels.integrations.accelerate import check_accelerator, join_groups
from cp_kernels.integrations.accelerate.groups import Groups
from cp_kernels.integrations.trainer import compat
from cp_kernels.integrations.transformers.adapter import returning_logits
from cp_kernels.integrations.trl import distillation
from cp_kernels.model.hosts import Settings
from cp_kernels.model.parallelize import apply_to_groups
from cp_kernels.patches import Patches


def parallelize_trainer(trainer: Trainer, settings: Settings) -> None:
    compat.check_private_api(trainer)
    kind = trl.kind_of(trainer)
    if "_cp_patches" in vars(trainer):
        raise ValueError(
            "this trainer is parallelized already; for other degrees, call cp_kernels.unparallelize on it first"
        )
    if getattr(trainer.args, "train_sampling_strategy", None) == "batch_rebalance":
        raise NotImplementedError(
            'train_sampling_strategy="batch_rebalance" gives each rank its own batch; use another'
        )
    if compat.is_tensor_parallel(trainer):
        raise NotImplementedError("parallelize does not support a trainer's tensor parallelism; leave tp_plan out")
    if not check_accelerator(trainer.accelerator, settings):
        return
    patches = Patches()
    if kind is trl.Kind.OWN_BATCHES:
        from cp_kernels.integrations.trl.rollouts import shard_scoring

        shard_scoring(trainer, settings, patches)
    else:
        if kind is trl.Kind.DISTILLING:
            distillation.check_distillation(trainer)
        for model in trl.models_of(trainer):
            apply_to_groups(model, settings)
        groups = join_groups(trainer.accelerator, trainer.model, patches)
        _count_groups(trainer, groups, patches)
        if kind is trl.Kind.DISTILLING:
            distillation.distill(trainer, groups, patches)
        _return_logits_where_read(trainer, patches)
        patches.wrap(trainer, "call_model_init", lambda build, *a, **k: apply_to_groups(build(*a, **k), settings))
    patches.set(trainer, "_cp_patches", patches)


def unparallelize_trainer(trainer: Trainer) -> None:
    if (patches := vars(trainer).get("_cp_patches")) is not None:
        patches.undo()
        compat.forget_accelerator(trainer)


def _count_groups(trainer: Trainer, groups: Groups, patches: Patches) -> None:
    """Make Trainer count groups where it counts ranks without asking its accelerator."""
    accelerator = trainer.accelerator
    patches.wrap(trainer, "get_total_train_batch_size", lambda total, args: total(args) // groups.size)
    patches.wrap(trainer, "floating_point_ops", lambda count, inputs: count(inputs) / groups.size)
    if hasattr(trainer, "get_resumed_dataloader"):
        patches.wrap(trainer, "get_resumed_dataloader", partial(compat.resume_loader, accelerator))
    patches.wrap(accelerator, "prepare_data_loader", partial(compat.seed_workers_by_group, groups.index))
    for step in ("training_step", "prediction_step") if groups.size > 1 else ():
        patches.wrap(trainer, step, _without_world_size)
    compat.forget_accelerator(trainer)


def _without_world_size(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a step in which the user's code cannot read `args.world_size`, by which it may mean groups or ranks."""
    stock = vars(TrainingArguments)["world_size"]

    def world_size(arguments: TrainingArguments) -> int:
        if compat.is_read_by_a_host():
            return stock.__get__(arguments)
        raise RuntimeError(
            "a parallelized trainer's step read args.world_size, which counts ranks, although the ranks of a group "
            "share one batch. To count batches use trainer.accelerator.num_processes, and for a collective of your "
            "own torch.distributed.get_world_size()"
        )

    with Patches() as patches:
        patches.set(TrainingArguments, "world_size", property(world_size))
        return step(*args, **kwargs)


def _return_logits_where_read(trainer: Trainer, patches: Patches) -> None:
    """Make calls with labels return whole logits where the trainer reads them. Compiled code otherwise keeps none."""

    def prediction_step(
        step: Callable[..., Any], model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with nullcontext() if prediction_loss_only else returning_logits(trainer.model):
            return step(model, inputs, prediction_loss_only, *args, **kwargs)

    def compute_loss(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with returning_logits(trainer.model):
            return compute(*args, **kwargs)

    patches.wrap(trainer, "prediction_step", prediction_step)
    if compat.own_loss_reads_logits(trainer):
        patches.wrap(trainer, "compute_loss", compute_loss)
        warnings.warn(
            f"{type(trainer).__name__}.compute_loss reads logits, so every rank will hold those of all tokens. "
            "cp_kernels.log_probs needs far less memory",
            stacklevel=7,
        )
