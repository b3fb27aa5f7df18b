"""A stock script with one more line equals the stock script on the data-parallel ranks alone."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch

from tests.ranks import run_ranks
from tests.trainers.loops import causal_lm_loop, diffusion_loop
from tests.trainers.runs import (
    assert_same_run,
    distillation_run,
    run_all,
    trainer_run,
    trl_run,
    with_deepspeed,
    with_fsdp,
)
from tests.transformers_models.tiny import IMAGE_TOKEN, tiny_model
from tests.transformers_models.zoo import build, transformers

SAVING = {"resume": True, "save_strategy": "steps", "save_steps": 1}
ADAM = {"optim": "adamw_torch", "adam_epsilon": 0.1}  # with the usual epsilon it would hide a wrong scale
ONLY_THE_HEAD = dict.fromkeys(("rope", "rms_norm", "swiglu"), False)
# An older Trainer resumes with a copy of the dispatching loader, which is refused.
DISPATCH = (
    {}
    if hasattr(transformers.Trainer, "get_resumed_dataloader")
    else {"accelerator_config": {"dispatch_batches": False}}
)
EXPERTS = partial(build, "mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5)
# A random delta net's output is near zero before its norm. With the default epsilon, one ulp in the weights moves the
# stock run's third gradient norm by up to 1%.
HYBRID = partial(tiny_model, "qwen3_5_text", initializer_range=0.1, rms_norm_eps=1e-3)


class ReadingLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + outputs.logits[inputs["labels"] != -100].square().sum() / num_items_in_batch / 100
        return (loss, outputs) if return_outputs else loss


def _dropping_labels(tokenizer):
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def drop(rows):
        batch = collate(rows)
        batch["labels"][torch.rand(batch["labels"].shape) < 0.3] = -100
        return batch

    return drop


def _vision_model():
    model = tiny_model("gemma3", initializer_range=0.1)
    for name, parameter in model.model.vision_tower.named_parameters():
        parameter.requires_grad_("mlp.fc1" in name and "layers" in name)
    return model


def _adding_images(tokenizer):
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def add(rows):
        batch = collate(rows)
        pixels = (batch["input_ids"][:, 0, None] * torch.arange(3 * 16 * 16)).cos().view(-1, 3, 16, 16)
        batch["input_ids"][:, 1:5], batch["labels"][:, 1:5] = IMAGE_TOKEN, -100
        return {**batch, "pixel_values": pixels, "token_type_ids": (batch["input_ids"] == IMAGE_TOKEN).long()}

    return add


def _fresh_model():
    return build()


def _in_workers(line, folder):
    return trainer_run(
        line, folder, collator=_dropping_labels, dataloader_num_workers=1, dataloader_multiprocessing_context="fork"
    )


sft, dpo, grpo = (partial(trl_run, kind) for kind in ("SFT", "DPO", "GRPO"))
distillation = partial(distillation_run, "Distillation")
accumulating = partial(trainer_run, gradient_accumulation_steps=2, max_grad_norm=0.5)
SHARING = {
    "trainer": partial(trainer_run, gradient_accumulation_steps=2, max_grad_norm=0.5, predict=True),
    "trainer-per-device-mean": partial(trainer_run, average_tokens_across_devices=False, eval_use_gather_object=True),
    "trainer-smoothing": partial(trainer_run, label_smoothing_factor=0.2),
    "trainer-experts": partial(trainer_run, model=EXPERTS),
    "trainer-own-loss": partial(trainer_run, cls=ReadingLogits),
    "trainer-model-init": partial(trainer_run, extra={"model_init": _fresh_model}),
    "trainer-stream-resumed": partial(trainer_run, stream=True, predict=True, **SAVING, **DISPATCH),
    "trainer-liger": partial(trainer_run, use_liger_kernel=True, liger_kernel_config=ONLY_THE_HEAD, max_steps=1),
    "trainer-images": partial(trainer_run, model=_vision_model, collator=_adding_images, max_grad_norm=0.5),
    "trainer-workers": _in_workers,
    "trainer-fsdp-resumed": partial(with_fsdp, partial(trainer_run, gradient_accumulation_steps=2, **SAVING, **ADAM)),
    "sft-assistant-only": partial(sft, assistant_only_loss=True, gradient_accumulation_steps=2, predict=True),
    "sft-packing": partial(sft, packing=True, max_length=40),
    "sft-padding-free": partial(sft, padding_free=True, max_length=None, gradient_checkpointing=False),
    "sft-stream": partial(sft, stream=True),
    "sft-lora-resumed": partial(sft, lora=True, **SAVING, **ADAM),
    "sft-smoothing": partial(sft, label_smoothing_factor=0.2),
    "sft-experts": partial(sft, model=EXPERTS),
    "sft-hybrid": partial(sft, model=HYBRID),
    "sft-fsdp": partial(with_fsdp, partial(sft, max_grad_norm=0.5)),
    "dpo": partial(dpo, gradient_accumulation_steps=2),
    "dpo-lora": partial(dpo, lora=True),
    "dpo-precomputed": partial(dpo, precompute_ref_log_probs=True),
    "dpo-fsdp": partial(with_fsdp, dpo),
    "kto": partial(trl_run, "KTO"),
    "reward": partial(
        trl_run, "Reward", model=partial(build, auto=transformers.AutoModelForSequenceClassification, num_labels=1)
    ),
    "loop": causal_lm_loop,
    "loop-stream": partial(causal_lm_loop, stream=True),
    "loop-diffusers": diffusion_loop,
    "distillation": partial(distillation, gradient_accumulation_steps=2, beta=0.5),
    "distillation-lora": partial(distillation, lora=True),
    "distillation-fsdp": partial(with_fsdp, distillation),
    "gkd": partial(distillation_run, "GKD", max_steps=3),
    "gold": partial(distillation_run, "GOLD"),
    "iw-opd": partial(distillation_run, "IWOPD"),
    "sdft": partial(distillation_run, "SDFT"),
    **{f"trainer-zero-{stage}": partial(with_deepspeed, stage, accumulating) for stage in (1, 2, 3)},
    "trainer-zero-2-resumed": partial(with_deepspeed, 2, partial(trainer_run, **SAVING, **ADAM)),
    "sft-zero-3": partial(with_deepspeed, 3, sft),
    "sft-lora-zero-2": partial(with_deepspeed, 2, partial(sft, lora=True)),
    "dpo-zero-3": partial(with_deepspeed, 3, dpo),
    "distillation-zero-3": partial(with_deepspeed, 3, distillation),
    **{f"loop-zero-{stage}": partial(with_deepspeed, stage, causal_lm_loop) for stage in (1, 3)},
}
if torch.cuda.is_available():
    del SHARING["trainer-liger"]  # on these CPU ranks it needs Triton's interpreter
OWN_BATCHES = {
    "grpo": partial(grpo, beta=0.1, gradient_accumulation_steps=2, num_iterations=2, top_entropy_quantile=0.5),
    "grpo-lora": partial(grpo, lora=True, beta=0.1, loss_type="bnpo", entropy_coef=0.1, max_grad_norm=0.5),
    "grpo-fsdp": partial(with_fsdp, grpo),
    "grpo-experts-resumed": partial(grpo, model=EXPERTS, **SAVING),
    **{
        f"grpo-zero-{stage}": partial(with_deepspeed, stage, partial(grpo, beta=0.1, gradient_accumulation_steps=2))
        for stage in (1, 2, 3)
    },
    "rloo": partial(trl_run, "RLOO"),
}
ALL = SHARING | OWN_BATCHES
if torch.__version__ < "2.10":  # with the oldest releases, the stock runs that resume fail on CPU ranks
    ALL = {name: run for name, run in ALL.items() if not name.endswith("resumed")}
if not find_spec("deepspeed"):
    ALL = {name: run for name, run in ALL.items() if "-zero-" not in name}
QUICK = ["trainer", "sft-packing", "dpo", "loop", "loop-diffusers", "grpo"]
LONGER = [
    "trainer-experts",
    "trainer-stream-resumed",
    "trainer-fsdp-resumed",
    "sft-assistant-only",
    "sft-lora-resumed",
    "sft-fsdp",
    "distillation",
    "trainer-zero-3",
]
# The degrees, the group of each rank, and the runs.
LAYOUTS = {
    "quick": ({"ring": 2}, [0, 0, 1, 1], QUICK),
    "longer": ({"ring": 2}, [0, 0, 1, 1], LONGER),
    "two-groups": ({"ulysses": 2}, [0, 0, 1, 1], [name for name in ALL if name not in QUICK + LONGER]),
    "one-group": ({}, [0, 0], list(ALL)),
    "strided-mesh": ({"ranks": [[0, 2], [1, 3]]}, [0, 1, 0, 1], ["trainer", "loop-stream", "grpo"]),
}
MARKS = {"quick": (), "longer": pytest.mark.extended}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("layout", [pytest.param(name, marks=MARKS.get(name, pytest.mark.slow)) for name in LAYOUTS])
def test_it_equals_the_stock_run(layout, tmp_path_factory, subtests):
    degrees, groups, wanted = LAYOUTS[layout]
    names = [name for name in wanted if name in ALL]

    def run(world, kind, degrees=None):
        runs = {name: kind[name] for name in names if name in kind}
        return run_ranks(world, run_all, runs, tmp_path_factory.mktemp("runs"), degrees, timeout=900)

    # Those whose ranks keep their own batches equal the stock run on all the ranks.
    shared, own, results = run(max(groups) + 1, SHARING), run(len(groups), OWN_BATCHES), run(len(groups), ALL, degrees)
    for name in names:
        with subtests.test(name):
            for rank, group in enumerate(groups):
                assert_same_run(results[rank][name], (shared[group] | own[rank])[name])


@pytest.mark.slow
def test_mixed_precision_errs_as_the_stock_run_does(tmp_path_factory):
    def updates(world, degrees, bf16):
        runs = {name: partial(run, bf16=bf16, max_steps=1) for name, run in (("trainer", trainer_run), ("sft", sft))}
        results = run_ranks(world, run_all, runs, tmp_path_factory.mktemp("runs"), degrees)[0]
        return [torch.cat([x.flatten() for x in result["updates"].values()]) for result in results.values()]

    for ours, stock, right in zip(updates(2, {}, True), updates(1, None, True), updates(1, None, False), strict=True):
        assert 0 < (ours - right).norm() <= 3 * (stock - right).norm()
