"""Everything that relies on the private API of transformers' Trainer."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Trainer

from cp_kernels.private_api import PrivateApi

TRAINER = PrivateApi("transformers", "parallelizing a Trainer")
_HOSTS = ("transformers", "trl")


def check_private_api(trainer: Trainer) -> None:
    names = ("accelerator", "gather_function", "get_total_train_batch_size", "floating_point_ops", "call_model_init")
    TRAINER.require_on(trainer, *names)


def is_tensor_parallel(trainer: Trainer) -> bool:
    return (getattr(trainer.model, "tp_size", None) or 1) > 1


def forget_accelerator(trainer: Trainer) -> None:
    """Drop what it took from its accelerator, which now counts in another way."""
    trainer.gather_function = partial(
        trainer.accelerator.gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
    )
    vars(trainer).pop("_eval_dataloaders", None)


def resume_loader(accelerator: Any, skip: Callable[..., Any], dataloader: Any, num_batches: int) -> Any:
    return accelerator.follow_copy(skip(dataloader, num_batches), dataloader)


def seed_workers_by_group(index: int, prepare: Callable[..., Any], data_loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Trainer seeds a loader's workers by rank, so a collator that draws would give a group different batches."""
    seed = getattr(data_loader, "worker_init_fn", None)
    if isinstance(seed, partial) and "rank" in seed.keywords:
        data_loader.worker_init_fn = partial(seed, rank=index)
    return prepare(data_loader, *args, **kwargs)


def is_read_by_a_host() -> bool:
    """Return whether the calling property is read by the trainers' own code, and not by the user's."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in _HOSTS


def own_loss_reads_logits(trainer: Trainer) -> bool:
    """Whether a subclass's `compute_loss` names them. If it gets at them in another way, it fails on None."""
    for cls in type(trainer).__mro__:
        method = vars(cls).get("compute_loss")
        if method is not None and cls.__module__.partition(".")[0] not in _HOSTS:
            code = getattr(inspect.unwrap(method), "__code__", None)
            if code is not None and "logits" in (*code.co_names, *code.co_consts, *code.co_varnames):
                return True
    return False
