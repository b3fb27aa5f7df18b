"""What is refused by name, and what a comparison with the stock run cannot show."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import StateDictType
from torch.utils.data import DataLoader

import cp_kernels
from tests.ranks import run_ranks
from tests.trainers.runs import ARGUMENTS, accelerate, as_under_torchrun, dataset, run_all, tokenizer, trl, trl_run
from tests.transformers_models.zoo import build, tokens, transformers

save_fsdp_model = accelerate.utils.save_fsdp_model
example = pytest.importorskip("examples.finetune_sft")


def _trainer(folder, **arguments):
    return transformers.Trainer(build(), transformers.TrainingArguments(folder, **ARGUMENTS | arguments))


def _refused_trainers(folder):
    with pytest.raises(ValueError, match="whose product divides it"):
        cp_kernels.parallelize(_trainer(folder), ring=3)
    with pytest.raises(ValueError, match="accelerate averages"):
        cp_kernels.parallelize(_trainer(folder), grad_reduction="sum")
    with pytest.raises(ValueError, match="parallelized already"):
        cp_kernels.parallelize(cp_kernels.parallelize(_trainer(folder)))
    trainer = _trainer(folder)
    with pytest.raises(ValueError, match="a trainer has its own"):
        cp_kernels.parallelize(trainer, accelerator=trainer.accelerator)
    for kind, message in (("MEGATRON_LM", "MEGATRON_LM"), ("FSDP", "FSDP1")):
        state = {"distributed_type": accelerate.DistributedType(kind), "fsdp_plugin": mock.Mock(fsdp_version=1)}
        with mock.patch.dict(vars(trainer.accelerator.state), state), pytest.raises(NotImplementedError, match=message):
            cp_kernels.parallelize(trainer)
    with (
        mock.patch.dict(vars(trainer.accelerator.state), parallelism_config=mock.Mock(cp_size=2)),
        pytest.raises(NotImplementedError, match="cp_size"),
    ):
        cp_kernels.parallelize(trainer)
    trainer.args.train_sampling_strategy = "batch_rebalance"
    with pytest.raises(NotImplementedError, match="batch_rebalance"):
        cp_kernels.parallelize(trainer)
    del trainer.gather_function
    with pytest.raises(RuntimeError, match=r"has no Trainer\.gather_function.*for parallelizing a Trainer"):
        cp_kernels.parallelize(trainer)

    from trl.experimental.orpo import ORPOTrainer

    class Mine(ORPOTrainer):
        def __init__(self):
            vars(self).update(vars(_trainer(folder)))

    with pytest.raises(NotImplementedError, match=r"does not support trl.*ORPOTrainer"):
        cp_kernels.parallelize(Mine())

    class Served(trl.DistillationTrainer):
        __init__ = Mine.__init__

    (served := Served()).args.use_vllm = True
    with pytest.raises(NotImplementedError, match="with use_vllm each rank"):
        cp_kernels.parallelize(served)


def _loops():
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(DataLoader(range(4)))
    with pytest.raises(ValueError, match=r"before accelerator\.prepare"):
        cp_kernels.parallelize(build(), accelerator=accelerator)

    accelerator = accelerate.Accelerator(cpu=True)
    model = build()
    torch.manual_seed(dist.get_rank())  # as in a script that seeds nothing
    cp_kernels.parallelize(model, accelerator=accelerator)
    for ids in accelerator.prepare(DataLoader(tokens(6), batch_size=2, shuffle=True)):
        model(inputs_embeds=model.model.embed_tokens(ids) + torch.randn(24))  # which raises unless the ranks agree
    with pytest.raises(ValueError, match="other groups of ranks"):
        cp_kernels.parallelize(build(), ring=1, accelerator=accelerator)
    stream = accelerator.prepare(DataLoader(dataset(lambda text: {"x": len(text())}, 6, stream=True)))
    with pytest.raises(RuntimeError, match=r"accelerator\.skip_first_batches"):
        list(accelerate.skip_first_batches(stream, 1))
    assert accelerate.Accelerator(cpu=True).num_processes == 2  # other instances are as they were


def _items_of_each_rank():
    accelerator, rank = accelerate.Accelerator(cpu=True), dist.get_rank()
    model = cp_kernels.parallelize(build(), accelerator=accelerator)
    for ids in accelerator.prepare(DataLoader(tokens(2))):
        assert accelerator.gather(ids).shape == (1, 19)
        model(ids)
        with accelerator.split_between_processes(list(range(6))) as items:
            assert len(items) == 3
        assert accelerator.gather_for_metrics(items) == list(range(6))
        assert accelerator.gather_for_metrics(torch.tensor(items)).tolist() == list(range(6))
        assert accelerator.reduce(torch.tensor(len(items))) == 6
    model(ids)
    assert accelerator.reduce(torch.tensor(3)) == 3 and accelerator.is_last_process == (rank == 1)

    for setter in (None, 0, None, 1):
        if rank == setter:
            accelerator.set_trigger()
        assert accelerator.check_trigger() == (setter is not None)


def _unparallelized_trainer(folder):
    trainer = _trainer(folder)
    stock = sorted(vars(trainer)), type(trainer.accelerator), sorted(vars(trainer.accelerator))
    assert cp_kernels.parallelize(trainer).accelerator.num_processes == 1
    assert cp_kernels.unparallelize(trainer).accelerator.num_processes == 2
    assert set(vars(trainer)) <= set(stock[0])
    assert (type(trainer.accelerator), sorted(vars(trainer.accelerator))) == stock[1:]
    trainer.model(tokens(seed=dist.get_rank()))  # which a parallel model would refuse


def _a_subclass_that_counts_ranks(folder):
    class Scaled(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * self.args.world_size

    arguments = transformers.TrainingArguments(folder, **ARGUMENTS)
    trainer = Scaled(build(), arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokens()])
    with pytest.raises(RuntimeError, match=r"args\.world_size.*accelerator\.num_processes"):
        cp_kernels.parallelize(trainer).train()
    assert arguments.world_size == 2


def _shards_saved_by_an_early_import(folder):
    accelerator = accelerate.Accelerator(cpu=True)
    model = cp_kernels.parallelize(build(), accelerator=accelerator)
    plugin = mock.Mock(fsdp_version=2, state_dict_type=StateDictType.SHARDED_STATE_DICT)
    with mock.patch("accelerate.utils.fsdp_utils._get_model_state_dict", return_value=dist.get_rank()):
        save_fsdp_model(plugin, accelerator, model, folder / "shards", use_dcp=False)
    dist.barrier()
    assert [torch.load(path) for path in sorted((folder / "shards").iterdir())] == [0, 1]


def _refusals(folder):
    as_under_torchrun()
    _refused_trainers(folder)
    _unparallelized_trainer(folder)
    _loops()
    _items_of_each_rank()
    _shards_saved_by_an_early_import(folder)
    _a_subclass_that_counts_ranks(folder)


def test_refusals_and_a_script_with_no_seed(tmp_path):
    run_ranks(2, _refusals, tmp_path)


def _turns_with_dropout(line, folder):
    scores = []

    def watch(trainer):
        line(trainer)
        trainer.model.model.layers[0].mlp.act_fn = torch.nn.Dropout(0.5)
        trainer.model.register_forward_hook(
            lambda model, args, output: scores.append(output.log_probs.detach()) if "log_probs" in output else None
        )

    trl_run("GRPO", watch, folder, max_steps=1)
    return scores[:4]


def test_both_runs_of_a_turn_draw_the_same_dropout(tmp_path):
    for result in run_ranks(2, partial(run_all, {"grpo": _turns_with_dropout}), tmp_path, {"ring": 2}):
        torch.testing.assert_close(result["grpo"][:2], result["grpo"][2:])


def _example(arguments):
    as_under_torchrun()
    return example.main(arguments)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks have gloo")
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tiny", "SmolLM2"])
def test_the_example_on_two_ranks_follows_one_process(tmp_path, real):
    arguments = [f"--output={tmp_path / 'tuned'}"]
    if not real:
        tokenizer().save_pretrained(tmp_path)
        build().save_pretrained(tmp_path)
        rows = dataset(
            lambda text: {"messages": [{"role": role, "content": text()} for role in ("user", "assistant")]}, 8
        )
        rows.to_json(tmp_path / "chats.jsonl")
        arguments += [f"--model={tmp_path}", f"--data={tmp_path / 'chats.jsonl'}"]
    [right] = run_ranks(1, _example, arguments, timeout=550)
    assert len(right) == 4
    for losses in run_ranks(2, _example, arguments, timeout=550):
        assert losses == pytest.approx(right, rel=1e-4)
    assert (tmp_path / "tuned/model.safetensors").exists()
