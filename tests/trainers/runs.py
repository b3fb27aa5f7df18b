"""Stock training scripts on tiny models. Each takes `line`, the call that a user adds, and returns what it produced."""

import os
import random
import sys
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

import cp_kernels
from cp_kernels.model import call_ops
from tests.transformers_models.zoo import VOCABULARY, build, transformers

accelerate, datasets, peft, tokenizers, trl = map(
    pytest.importorskip, ("accelerate", "datasets", "peft", "tokenizers", "trl")
)
from trl import DPOTrainer, GRPOTrainer, KTOTrainer, RewardTrainer, RLOOTrainer, SFTTrainer  # noqa: E402

WORDS = [f"w{index}" for index in range(VOCABULARY - 4)]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content }} <end> "
    "{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
ARGUMENTS = {
    "use_cpu": True,
    "bf16": False,
    "optim": "sgd",  # Adam would hide a wrong scale
    "learning_rate": 0.05,
    "max_grad_norm": 0,
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "include_num_input_tokens_seen": "all",
    "dataloader_pin_memory": False,
}
_TIMES = ("runtime", "per_second", "time", "mfu")


def as_under_torchrun():
    rank, world = dist.get_rank(), dist.get_world_size()
    if world > 1:
        os.environ.update(RANK=f"{rank}", LOCAL_RANK=f"{rank}", WORLD_SIZE=f"{world}", LOCAL_WORLD_SIZE=f"{world}")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # read, but the group exists already
    else:
        dist.destroy_process_group()
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore", FutureWarning)


def run_all(runs, folder, degrees):
    """On each rank. With no degrees they are stock runs."""
    as_under_torchrun()
    results = {}
    for name, run in runs.items():
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
        with mock.patch.object(call_ops, "BACKWARD", wraps=call_ops.BACKWARD) as sharded_backward:
            results[name] = run(partial(_line, degrees), Path(folder, name))
        assert sharded_backward.called == (degrees is not None), name
    return results


def _line(degrees, target, **options):
    if degrees is None:
        return
    if "ranks" in degrees:
        degrees = {"mesh": DeviceMesh("cpu", degrees["ranks"], mesh_dim_names=("data", "ring"))}
    assert cp_kernels.parallelize(target, **degrees, **options) is target


def assert_same_run(result, right):
    assert result.keys() == right.keys()
    for name, update in right["updates"].items():
        assert update.abs().max() > 0, name
        assert (result["updates"][name] - update).abs().max() <= 1e-3 * update.abs().max() + 2e-7, name
    for name in right.keys() - {"updates"}:
        torch.testing.assert_close(result[name], right[name], rtol=2e-4, atol=1e-4, equal_nan=True)


@contextmanager
def fsdp_on_a_cpu():
    """accelerate offers FSDP only on accelerators, though it runs over gloo."""
    initialize = accelerate.state.AcceleratorState.__init__

    def with_fsdp(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        if plugin := kwargs.get("fsdp_plugin") or vars(self).get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, plugin

    with mock.patch.object(accelerate.state.AcceleratorState, "__init__", with_fsdp), mock.patch.dict(os.environ):
        yield


@contextmanager
def _group_of_one():
    """An engine needs a process group even in one process, and remembers it."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with (
        mock.patch.dict(os.environ, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0"),
        mock.patch("deepspeed.comm.comm.cdb", None),
        mock.patch("deepspeed.utils.groups._WORLD_GROUP", None),
    ):
        yield
    dist.destroy_process_group()


def with_deepspeed(stage, run, line, folder):
    zero = {"stage": stage, "reduce_bucket_size": 2000, "stage3_param_persistence_threshold": 0}
    config = {"zero_optimization": zero | {"stage3_gather_16bit_weights_on_model_save": True}}
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    # accelerate turns DeepSpeed on only without `cpu`, and chooses gloo only with it.
    state, choose_backend = accelerate.PartialState, accelerate.PartialState._prepare_backend
    with (
        mock.patch.object(state, "_prepare_backend", lambda self, cpu, *args: choose_backend(self, True, *args)),
        mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None),  # it is slow to compile, and needs AVX-512
        mock.patch.dict(os.environ),
        nullcontext() if dist.is_initialized() else _group_of_one(),
    ):
        try:
            return run(line, folder, deepspeed=config | dict.fromkeys(batch, "auto"), use_cpu=False)
        finally:
            transformers.integrations.deepspeed.unset_hf_deepspeed_config()


def tokenizer():
    words = {word: index for index, word in enumerate(["<pad>", "<end>", "user", "assistant", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )


def byte_tokenizer():
    """GOLD takes no other kind."""
    pieces = ["<pad>", "<end>", *sorted(set("Ġw0123456789userassistant"))]
    pieces += [f"w{number}" for number in range(10, 10 + VOCABULARY - len(pieces))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )


def dataset(row, size, stream=False):
    draw = random.Random(size)
    rows = datasets.Dataset.from_list(
        [row(lambda: " ".join(draw.choices(WORDS, k=draw.randint(3, 12)))) for _ in range(size)]
    )
    return rows.to_iterable_dataset(num_shards=2) if stream else rows


def weights(model):
    partitioned = [x for x in model.parameters() if hasattr(x, "ds_id")]
    with sys.modules["deepspeed"].zero.GatheredParameters(partitioned) if partitioned else nullcontext():
        return {
            name: (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().clone()
            for name, x in model.named_parameters()
            if x.requires_grad
        }


def updates(model, before):
    return {name: x - before[name] for name, x in weights(model).items()}


def _train(make, line, folder, predict=False, resume=False):
    trainer = make()
    line(trainer)
    before = weights(trainer.model)
    trainer.train()
    assert isinstance(trainer.model, FSDPModule) == bool(trainer.args.fsdp)
    assert trainer.is_deepspeed_enabled == bool(trainer.args.deepspeed)
    if resume:
        trainer = make()
        line(trainer)
        trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-1")
    result = {"updates": updates(trainer.model, before), "batch size": trainer.get_total_train_batch_size(trainer.args)}
    trainer.evaluate()
    if predict:
        output = trainer.predict(trainer.eval_dataset)
        result |= {"predictions": output.predictions[output.label_ids != -100], "labels": output.label_ids}
    history = trainer.state.log_history
    return result | {
        "logs": [{name: x for name, x in log.items() if not any(t in name for t in _TIMES)} for log in history]
    }


def _accuracy(prediction):
    scored = prediction.label_ids != -100
    return {"rows": len(scored), "top": prediction.predictions[scored].max(-1).mean()}


def _lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)


def trainer_run(
    line,
    folder,
    model=build,
    cls=transformers.Trainer,
    stream=False,
    predict=False,
    resume=False,
    collator=None,
    extra=None,
    **arguments,
):
    def make():
        words = tokenizer()
        length = {"padding": "max_length", "max_length": 24} if stream else {}  # the dispatcher joins batches
        train, test = (dataset(lambda text: dict(words(f"{text()} {text()}", **length)), n, stream) for n in (15, 7))
        return cls(
            **(extra or {"model": model()}),
            args=transformers.TrainingArguments(folder, **ARGUMENTS | arguments),
            train_dataset=train,
            eval_dataset=test,
            data_collator=(collator or partial(transformers.DataCollatorForLanguageModeling, mlm=False))(words),
            compute_metrics=_accuracy if predict else None,
        )

    return _train(make, line, folder, predict, resume)


def _chat(text):
    return {"messages": [{"role": "user", "content": text()}, {"role": "assistant", "content": text()}]}


def _preference(text):
    return {"prompt": f"{text()} ", "chosen": text(), "rejected": text()}


def _reward(completion_ids, **_):
    return [sum(ids) % 7 / 3 for ids in completion_ids]


_ROLLOUTS = {"num_generations": 2, "max_completion_length": 6, "max_steps": 2}
_TRL = {
    "SFT": (SFTTrainer, _chat, {}),
    "DPO": (DPOTrainer, _preference, {}),
    "KTO": (KTOTrainer, lambda text: {"prompt": f"{text()} ", "completion": text(), "label": len(text()) % 2 == 0}, {}),
    "Reward": (RewardTrainer, _preference, {}),
    "GRPO": (GRPOTrainer, lambda text: {"prompt": text()}, _ROLLOUTS),
    "RLOO": (RLOOTrainer, lambda text: {"prompt": text()}, _ROLLOUTS),
}


def trl_run(kind, line, folder, model=build, lora=False, stream=False, predict=False, resume=False, **arguments):
    cls, row, defaults = _TRL[kind]
    saved = folder / f"model-{os.getpid()}"  # TRL loads its reference model from there
    _save(model(), saved)

    def rows(size):
        if not arguments.get("precompute_ref_log_probs"):
            return dataset(row, size, stream)
        with accelerate.PartialState(cpu=True).main_process_first():  # the ranks read its results from a shared cache
            if not (folder / f"{size}").exists():
                dataset(row, size).save_to_disk(folder / f"{size}")
        return datasets.load_from_disk(folder / f"{size}")

    def make():
        torch.manual_seed(0)
        return cls(
            str(saved),
            args=getattr(trl, f"{kind}Config")(str(folder), **ARGUMENTS | defaults | arguments),
            train_dataset=rows(15),
            eval_dataset=rows(2 if defaults is _ROLLOUTS else 7),
            processing_class=tokenizer(),
            peft_config=_lora() if lora else None,
            **({"reward_funcs": _reward} if defaults is _ROLLOUTS else {}),
            **({"compute_metrics": _accuracy} if predict else {}),
        )

    return _train(make, line, folder, predict, resume)


_DISTILLING = {
    "Distillation": ("trl", lambda text: {"prompt": text()}, {"max_completion_length": 6}),
    "GKD": ("trl.experimental.gkd", _chat, {"max_new_tokens": 6}),
    "GOLD": ("trl.experimental.gold", _chat, {"max_completion_length": 6}),
    "IWOPD": ("trl.experimental.iw_opd", _chat, {"max_completion_length": 6, "max_length": 40}),
    "SDFT": (
        "trl.experimental.sdft",
        lambda text: {"prompt": text(), "privileged_context": text()},
        {"max_completion_length": 6, "num_generations": 1, "distillation_topk": 5},
    ),
}


def distillation_run(kind, line, folder, lora=False, **arguments):
    """The teacher has other heads, and a window, by which its tokens lie elsewhere."""
    home, row, defaults = _DISTILLING[kind]
    with warnings.catch_warnings(action="ignore"):  # that it is experimental
        home = import_module(home)
    student, teacher = (folder / f"{name}-{os.getpid()}" for name in ("student", "teacher"))
    _save(build(), student)
    _save(build("mistral", num_attention_heads=2, num_key_value_heads=2, hidden_size=16), teacher)
    words = byte_tokenizer() if kind == "GOLD" else tokenizer()
    words.save_pretrained(teacher)

    def make():
        return getattr(home, f"{kind}Trainer")(
            str(student),
            args=getattr(home, f"{kind}Config")(str(folder), **ARGUMENTS | {"max_steps": 2} | defaults | arguments),
            train_dataset=dataset(row, 15),
            eval_dataset=dataset(row, 4),
            processing_class=words,
            peft_config=_lora() if lora else None,
            **({} if kind == "SDFT" else {"teacher_model": str(teacher)}),
        )

    return _train(make, line, folder)


def _save(model, folder):
    with mock.patch.object(dist, "is_initialized", return_value=False):  # or only the first rank would write
        model.save_pretrained(folder)


def with_fsdp(run, line, folder):
    config = {"version": 2, "cpu_ram_efficient_loading": False, "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"]}
    with fsdp_on_a_cpu():
        return run(line, folder, **({"fsdp": True, "fsdp_config": config} if dist.is_initialized() else {}))
