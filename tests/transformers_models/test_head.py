"""The head on each rank's own tokens, in chunks: the loss, `log_probs`, `logits_to_keep` and other libraries' heads."""

import copy
import weakref
from importlib import import_module
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import convert_outputs_to_fp32
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cp_kernels
from cp_kernels.integrations.transformers.head.cross_entropy import chunked_cross_entropy
from cp_kernels.parallel import transport
from tests.known import Known
from tests.ranks import run_ranks
from tests.shares import sum_shares
from tests.transformers_models.compare import compare_gradients, compare_outputs
from tests.transformers_models.tiny import text_inputs, tiny_pair
from tests.transformers_models.zoo import (
    VOCABULARY,
    assert_close,
    assert_same_gradients,
    build,
    build_pair,
    check_logits,
    check_loss,
    packed_positions,
    project,
    tokens,
    transformers,
)

IDS = tokens(2, 61)  # five chunks on each rank
LABELS = IDS.masked_fill(torch.arange(61) < torch.tensor([[7], [40]]), -100)


class Allocations(TorchDispatchMode):
    """The most bytes alive at once, and the most tokens that any tensor had logits for."""

    def __init__(self, vocabulary=VOCABULARY):
        super().__init__()
        self.vocabulary, self.alive, self.peak, self.tokens = vocabulary, {}, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and (key := id(storage := x.untyped_storage())) not in self.alive:
                self.alive[key] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, key)
            if "softmax" in func.__name__ and x.shape[-1] == self.vocabulary:
                self.tokens = max(self.tokens, x.shape[:-1].numel())
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def right_log_probs(reference, labels, **inputs):
    logits = reference(**inputs, use_cache=False).logits[:, :-1].float()
    return -torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels[:, 1:], reduction="none")


def check_log_probs(model, reference, **inputs):
    result, right = cp_kernels.log_probs(model, **inputs), right_log_probs(reference, **inputs)
    assert_close(result, right)
    assert not result[inputs["labels"][:, 1:] == -100].any()
    project(result).backward()
    project(right).backward()
    sum_shares(model)
    assert_same_gradients(model, reference)


def check_both(model, reference, chunked=True, **options):
    check_loss(model, reference, input_ids=IDS, labels=LABELS, **options)
    check_log_probs(model, reference, input_ids=IDS, labels=LABELS, **options)
    with torch.no_grad(), Allocations() as seen:
        model(input_ids=IDS, labels=IDS)
        cp_kernels.log_probs(model, input_ids=IDS)
    assert seen.tokens == 12 if chunked else seen.tokens >= 60


def _adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **options))


def _heads():
    check_both(*build_pair())
    check_both(*build_pair(parallel={"ulysses": 2, "grad_reduction": "sum"}, tie_word_embeddings=True))
    check_both(*build_pair("gemma2", final_logit_softcapping=1.5))
    check_both(*build_pair("granite", logits_scaling=3.0))
    check_both(*build_pair("cohere", logit_scale=0.3))
    check_both(*build_pair("phi"))  # with a bias
    frozen = {"target_modules": ["q_proj"]}
    for options in ({"target_modules": ["lm_head"]}, frozen, frozen | {"modules_to_save": ["lm_head"]}):
        check_both(cp_kernels.parallelize(_adapted(build(), **options), ring=2), _adapted(build(), **options))

    pair = build_pair()
    for each in pair:
        each.lm_head.register_forward_hook(lambda module, args, logits: logits * 2)
    check_both(*pair, chunked=False)

    pair = build_pair("granite")
    for each in pair:
        vars(each.config)["logits_scaling"] = torch.linspace(1, 2, VOCABULARY)  # no step that can be deferred
    check_both(*pair, chunked=False)


def _inputs():
    model, reference = build_pair()
    check_log_probs(model, reference, input_ids=IDS, labels=LABELS, position_ids=packed_positions([20, 41], [61]))
    check_loss(model, reference, input_ids=IDS, labels=IDS.masked_fill(torch.arange(61) != 60, -100))  # on one rank
    with cp_kernels.unsharded(model):
        check_log_probs(model, reference, input_ids=IDS + 0, labels=LABELS.roll(dist.get_rank()))
    valid = (torch.arange(61) < torch.tensor([[61], [9]])).long()
    right = right_log_probs(reference, IDS.masked_fill(valid == 0, -100), input_ids=IDS, attention_mask=valid)
    with torch.inference_mode():
        assert_close(cp_kernels.log_probs(model, input_ids=IDS, attention_mask=valid), right)
    assert cp_kernels.log_probs(model, input_ids=IDS[:, :1]).shape == (2, 0)
    with pytest.raises(ValueError, match="labels of the same"):
        cp_kernels.log_probs(model, input_ids=IDS, labels=IDS[:, 1:])
    with pytest.raises(ValueError, match="not parallelized"):
        cp_kernels.log_probs(reference, input_ids=IDS)
    with pytest.raises(TypeError, match="causal language model"):
        cp_kernels.log_probs(build_pair(auto=transformers.AutoModel)[0], input_ids=IDS)
    assert isinstance(model.lm_head, torch.nn.Linear)


def _wrappers():
    model, reference = build_pair()
    check_both(DistributedDataParallel(model, find_unused_parameters=True), reference)
    mesh = init_device_mesh("cpu", (2,))
    for units in (lambda model: [], lambda model: [model.lm_head], lambda model: [[model.model.norm, model.lm_head]]):
        model, reference = build_pair()
        for unit in (*model.model.layers, *units(model), model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        check_both(model, reference)

    model, reference = build_pair()
    for unit in (model.lm_head, model):
        fully_shard(
            unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16 if unit is not model else None)
        )
    check_log_probs(model, reference, input_ids=IDS, labels=LABELS)  # the scores are not rounded


def _kept():
    model, reference = build_pair()
    mask = torch.zeros(2, 61, dtype=torch.bool).index_fill(1, torch.tensor([3, 30]), True)
    mask[1, 60] = True
    two_dims = (
        [torch.tensor([[5, 60], [31, 0]]), mask] if hasattr(transformers.modeling_utils, "slice_logits_to_keep") else []
    )
    for kept in (1, 40, 99, torch.tensor([-1, 30, 30, 2]), *two_dims):
        check_logits(model, reference, input_ids=IDS, logits_to_keep=kept)
    check_logits(model, reference, input_ids=IDS, logits_to_keep=3, position_ids=packed_positions([20, 41], [61]))
    check_logits(model, reference, input_ids=IDS[:, :1], logits_to_keep=1)
    with (
        mock.patch.object(transport, "all_reduce", wraps=transport.all_reduce) as all_reduce,
        mock.patch.object(
            cp_kernels.Sharding, "gather", autospec=True, side_effect=cp_kernels.Sharding.gather
        ) as gather,
    ):
        model(IDS, logits_to_keep=3)
    assert [call.args[0].shape for call in all_reduce.call_args_list] == [(2, 3, 24)]
    assert not any(call.args[1].is_floating_point() for call in gather.call_args_list)


def _memory():
    model, _ = build_pair(vocab_size=8192, num_hidden_layers=1)
    ids = tokens(1, 1024)
    for step in (lambda: model(ids, labels=ids).loss, lambda: cp_kernels.log_probs(model, input_ids=ids).sum()):
        with Allocations() as seen:
            step().backward()
        assert seen.peak < 512 * 8192 * 4


def _mixed_precision():
    """As accelerate wraps a forward: autocast has ended, and the logits were widened, before `log_probs` reads them."""
    model, plain = build_pair(attn_implementation="sdpa")
    right = right_log_probs(plain, LABELS, input_ids=IDS)
    for each in (model, plain):
        each.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(each.forward))
    dtypes = set()
    model.lm_head.forward = Known(lambda x, project=model.lm_head.forward: (dtypes.add((y := project(x)).dtype), y)[1])
    with Allocations() as seen:
        result = cp_kernels.log_probs(model, input_ids=IDS, labels=LABELS)
        (result.sum() + model(input_ids=IDS, labels=LABELS).loss).backward()
    assert (dtypes, seen.tokens) == ({torch.bfloat16}, 12)
    assert (result - right).norm() <= 2 * (right_log_probs(plain, LABELS, input_ids=IDS) - right).norm()


def _deterministic():
    torch.use_deterministic_algorithms(True)
    check_both(*build_pair())
    torch.use_deterministic_algorithms(False)


def _all_cases():
    for case in (_deterministic, _heads, _mixed_precision, _inputs, _wrappers, _kept, _memory):
        case()


def test_the_loss_log_probs_and_kept_logits():
    run_ranks(2, _all_cases)


def _compiled():
    model, reference = build_pair(num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    check_log_probs(compiled, reference, input_ids=IDS, labels=LABELS)
    check_logits(compiled, reference, input_ids=IDS, logits_to_keep=2)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")  # the model's hooks stay eager
    check_loss(model, reference, input_ids=IDS, labels=LABELS)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_loss(model, reference, input_ids=IDS, labels=IDS.clone())


@pytest.mark.slow
def test_compiled():
    run_ranks(2, _compiled)


def _trl():
    from trl.trainer.utils import add_fused_lm_head

    for family, extra in (("gemma2", {}), ("gpt_oss", {"output_router_logits": True, "num_items_in_batch": 50})):
        pair = build_pair(family)
        for each in pair:
            add_fused_lm_head(each, temperature=0.7, outputs=("log_probs", "entropy", "is_top1"))
        support = torch.stack([IDS, (IDS + 1) % VOCABULARY, torch.full_like(IDS, -1)], dim=-1)
        for inputs in ({"labels": LABELS}, {"shift_labels": LABELS}, {"labels": LABELS, "support_ids": support}):
            output, right = (each(input_ids=IDS, fused_lm_head=True, **inputs, **extra) for each in pair)
            assert output.keys() == right.keys()
            torch.testing.assert_close(dict(output), dict(right), rtol=1e-4, atol=1e-4)
            for each in (output, right):
                (each.loss + project(each.log_probs) + project(each.entropy)).backward()
            assert_same_gradients(*pair)


def test_trls_fused_head():
    pytest.importorskip("trl")
    run_ranks(2, _trl)


def _liger():
    from liger_kernel.transformers.model import llama

    model, reference = build_pair()
    model.forward = llama.lce_forward.__get__(model)
    ids = tokens(1, 9)
    with mock.patch.object(llama, "LigerForCausalLMLoss", wraps=llama.LigerForCausalLMLoss) as fused:
        check_loss(model, reference, input_ids=ids, labels=ids)
    assert fused.call_args.kwargs["hidden_states"].shape[1] == 5 - dist.get_rank()
    check_both(model.eval(), reference.eval())

    for name, extra in (("qwen3_moe", {"output_router_logits": True}), ("falcon_h1", {})):
        settings = {"num_hidden_layers": 1} | ({"router_aux_loss_coef": 1.0} if extra else {})
        model, reference = (each.train() for each in tiny_pair(name, **settings))
        model.forward = import_module(f"liger_kernel.transformers.model.{name}").lce_forward.__get__(model)
        ids = text_inputs(9)["input_ids"]
        losses = [each(input_ids=ids, labels=ids, use_cache=False, **extra).loss for each in (model, reference)]
        compare_outputs(*losses, f"{name}'s losses")
        sum(losses).backward()
        compare_gradients(model, reference)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_ligers_fused_head():
    pytest.importorskip("liger_kernel")
    run_ranks(2, _liger)


def _gradients(loss, head, hidden):
    return torch.autograd.grad(loss, [hidden, *head.parameters()])


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
def test_chunks_add_no_rounding_to_speak_of(precision, summed):
    torch.manual_seed(0)
    exact = torch.nn.Linear(16, 300).bfloat16().double()
    hidden, labels = torch.randn(1, 512, 16).bfloat16().double(), torch.randint(300, (1, 512))
    weights = torch.full((), 0.37) if summed else torch.rand(1, 512)

    def run(dtype, chunked):
        head, x = copy.deepcopy(exact).to(dtype), hidden.to(dtype).requires_grad_()
        with torch.autocast("cpu", enabled=dtype == torch.float32):
            if chunked:
                losses = chunked_cross_entropy(head, head, x, labels, ignore_index=-100, summed=summed)
            else:
                losses = torch.nn.functional.cross_entropy(head(x).float().mT, labels, reduction="none")
        return _gradients((losses * weights).sum(), head, x)

    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    for result, plain, right in zip(run(dtype, True), run(dtype, False), run(torch.float64, False), strict=True):
        assert result.dtype == dtype
        assert (result - right).norm() <= 2 * (plain - right).norm()


def test_backward_repeats_the_heads_dropout():
    head = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 9))
    hidden, labels = torch.randn(1, 40, 4, requires_grad=True), torch.randint(9, (1, 40))
    results = []
    for summed in (True, False):
        torch.manual_seed(0)
        loss = chunked_cross_entropy(head, head, hidden, labels, ignore_index=-100, summed=summed).sum()
        results.append((*_gradients(loss, head, hidden), torch.rand(1)))
    torch.testing.assert_close(*results)
