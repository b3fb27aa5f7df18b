"""Hooks, subclasses and step caches inside a model see the whole sequence."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers import UNet2DConditionModel
from diffusers.hooks import HookRegistry, ModelHook
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import cp_kernels
from cp_kernels.integrations.diffusers import backend
from cp_kernels.integrations.transformers import interface
from cp_kernels.model.state import parallelism_of
from tests.diffusers_models import zoo
from tests.diffusers_models.compare import assert_same, gradients_of, loss_of
from tests.drift import run_cases
from tests.marks import extended
from tests.model.subjects import LLAMA, blocks_of, denoise, hidden_in, inputs_of, make
from tests.model.twins import assert_same_script, matrix_work, step
from tests.transformers_models.compare import padding
from tests.transformers_models.tiny import preload, text_inputs, tiny_model
from tests.transformers_models.zoo import build, packed_positions, tokens, transformers

preload("bert", "mixtral", "qwen3_5_text")


def _a_projector_on_kept_states():
    def keep(model):
        model.kept = []
        blocks_of(model)[0].register_forward_hook(lambda *call: model.kept.append(hidden_in(call[2])))

    def script(name, with_output, model):
        output, hidden = model(**inputs_of(name))[0], model.kept.pop()
        projector = nn.Linear(hidden.shape[-1], 3)
        with torch.no_grad():
            size = hidden.norm()  # the first read, which is not the one in the loss
        loss = projector(hidden).cumsum(1).square().mean() + (loss_of(output) if with_output else 0)
        loss.backward()
        return gradients_of(model) | gradients_of(projector) | {"size": size, "hidden": hidden.detach()}

    for name in (zoo.FLUX, zoo.WAN, LLAMA):
        for with_output in (True, False):
            assert_same_script(partial(make, name), partial(script, name, with_output), keep)


def _a_loss_that_a_hook_makes():
    def keep(model):
        model.terms = []
        blocks_of(model)[0].register_forward_hook(lambda *call: model.terms.append(hidden_in(call[2]).square().mean()))

    def script(name, model):
        model(**inputs_of(name))
        model.terms.pop().backward()
        return gradients_of(model)

    for name in (zoo.FLUX, LLAMA):
        assert_same_script(partial(make, name), partial(script, name), keep)


def _shift(module, args):
    return torch.cat([args[0][:, :1], args[0][:, :-1]], 1), *args[1:]


def _steer(module, args, output):
    output = output.clone()
    output[:, 6:] += 0.5
    return output


def _numbered(x):
    return x * (1 + torch.arange(x.shape[1]) / 8)[:, None]


def _hooks_that_read_positions():
    def change(model):
        first, last = blocks_of(model)[0], blocks_of(model)[-1]
        feed_forward = next(getattr(first, name) for name in ("mlp", "ff", "ffn") if hasattr(first, name))
        feed_forward.register_forward_pre_hook(_shift)
        [each for each in last.modules() if isinstance(each, nn.Linear)][-1].register_forward_hook(_steer)
        stock = feed_forward.forward
        feed_forward.forward = lambda x: stock(_numbered(x))

    for name in (zoo.FLUX, zoo.WAN, LLAMA):
        assert_same_script(partial(make, name), lambda model, name=name: step(model, **inputs_of(name)), change)


def _hooks_on_a_decoder_in_each_kind_of_batch(family):
    def change(model):
        blocks_of(model)[0].register_forward_pre_hook(_shift)
        blocks_of(model)[1].self_attn.k_proj.register_forward_hook(_steer)
        model.model.register_forward_pre_hook(
            lambda _, args, given: (args, given | {"input_ids": given["input_ids"].flip(1)}), with_kwargs=True
        )

    def script(model):
        ids, found = tokens(), {}
        batches = {
            "packed": {"position_ids": packed_positions([5, 14], [2, 9, 8])},
            "padded": {"attention_mask": padding(19, right=4)},
        }
        for kind, given in batches.items():
            labels = ids.masked_fill(given.get("attention_mask", ids) == 0, -100)
            model.zero_grad()
            model(input_ids=ids, labels=labels, use_cache=False, **given).loss.backward()
            found |= {f"{kind} {name}": x for name, x in gradients_of(model).items()}
            model.gradient_checkpointing_enable()
        with torch.no_grad():
            cache = model.eval()(input_ids=ids, use_cache=True).past_key_values
            return found | {"decoded": model(input_ids=ids[:, :2], past_key_values=cache).logits}

    assert_same_script(partial(build, family), script, change)


def _a_global_hook_and_a_layer_of_torchs():
    def steer_linears(module, args, output):
        return _steer(module, args, output) if isinstance(module, nn.Linear) and output.ndim == 3 else None

    for name in (zoo.FLUX, LLAMA):
        with nn.modules.module.register_module_forward_hook(steer_linears):
            assert_same_script(partial(make, name), lambda model, name=name: step(model, **inputs_of(name)))

    def add_a_softmax(model):
        layer = blocks_of(model)[0]
        layer.mlp = nn.Sequential(layer.mlp, nn.Softmax(dim=1))

    assert_same_script(build, lambda model: step(model, **inputs_of(LLAMA)), add_a_softmax)


def _hooks_on_gradients():
    def change(model):
        model.seen = {}

        def watch(module, args, output):
            model.seen["kept"] = output
            output.retain_grad()
            output.register_hook(lambda gradient: gradient / gradient.norm())

        blocks_of(model)[0].mlp.register_forward_hook(watch)
        blocks_of(model)[1].mlp.register_full_backward_hook(lambda _, __, given: model.seen.update(given=given[0]))

    def script(model):
        return step(model, **inputs_of(LLAMA)) | {"retained": model.seen["kept"].grad, "given": model.seen["given"]}

    assert_same_script(build, script, change)


def _a_hook_that_logs_on_one_rank():
    def log(module, args, output):
        if dist.get_rank() == 0:
            read(hidden_in(output))

    for name in (zoo.FLUX, LLAMA):
        model = cp_kernels.parallelize(make(name), ring=2)
        for block in (blocks_of(model)[0], blocks_of(model)[-1]):
            for read in (lambda x: x.abs().mean().item(), lambda x: x[..., :3].tolist()):  # noqa: B007
                with block.register_forward_hook(log), pytest.raises(ValueError, match="ranks disagree"):
                    model(**inputs_of(name))
        assert_same(step(model, **inputs_of(name)), step(make(name), **inputs_of(name)))


class WithZLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        output = super().forward(input_ids, labels=labels, output_hidden_states=True, use_cache=False)
        output.loss = output.loss + output.logits.logsumexp(-1).square().mean() + output.hidden_states[1].var()
        return output


class Counting(transformers.LlamaModel):
    def forward(self, input_ids):
        return super().forward(inputs_embeds=_numbered(self.embed_tokens(input_ids)), return_dict=False)[0].cumsum(1)


def _subclasses():
    def as_a(kind, **options):
        model = build(**options)
        model.__class__ = kind
        return model

    ids = tokens(2, 60)
    model = assert_same_script(partial(as_a, WithZLoss), lambda model: step(model, ids, labels=ids))
    assert matrix_work(model, ids, labels=ids) < 0.55 * matrix_work(as_a(WithZLoss), ids, labels=ids)
    assert_same_script(partial(as_a, Counting, auto=transformers.AutoModel), lambda model: step(model, ids))


class Skipping(ModelHook):
    """Reuses a block's change while its input moves little."""

    def __init__(self, skips):
        super().__init__()
        self.last, self.change, self.skips = None, None, skips

    def new_forward(self, module, *args, **kwargs):
        return self.run(self.fn_ref.original_forward, *args, **kwargs)

    def run(self, forward, *args, **kwargs):
        x = args[0] if args else kwargs["hidden_states"]
        self.skips.append(self.last is not None and bool((x - self.last).abs().mean() / self.last.abs().mean() < 0.12))
        if self.skips[-1]:
            return (*self.change[:-1], x + self.change[-1]) if isinstance(self.change, tuple) else x + self.change
        output = forward(*args, **kwargs)
        self.last, self.change = x, (*output[:-1], output[-1] - x) if isinstance(output, tuple) else output - x
        return output


def _step_caches(*names):
    def as_a_hook(model):
        HookRegistry.check_if_exists_or_initialize(blocks_of(model)[0]).register_hook(Skipping(skips), "skipping")

    def as_a_forward(model):
        block = blocks_of(model)[0]
        block.forward = partial(Skipping(skips).run, block.forward)

    for name in names:
        for change in (as_a_hook, as_a_forward):
            skips = []
            assert_same_script(partial(make, name), partial(denoise, name), change)
            assert skips[:6] * 3 == skips and 0 < sum(skips[1:6]) < 5, (name, skips)


def _a_forward_replaced_on_the_class():
    kind = type(make(zoo.WAN))
    model, stock, inputs = cp_kernels.parallelize(make(zoo.WAN), ring=2), kind.forward, inputs_of(zoo.WAN)
    model(**inputs)

    def forward(self, hidden_states, **inputs):
        with self.blocks[0].ffn.register_forward_hook(_steer):
            return stock(self, hidden_states, **inputs)

    kind.forward = forward
    try:
        assert_same(step(model, **inputs), step(make(zoo.WAN), **inputs))
    finally:
        kind.forward = stock


def _halving_attention(module, query, key, value, attention_mask, scaling, **_):
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling / 2).transpose(1, 2), None


def _an_attention_function_of_ones_own():
    transformers.AttentionInterface.register("halving", _halving_attention)
    ids, own = tokens(1, 90), partial(build, attn_implementation="halving")
    model = assert_same_script(own, lambda model: step(model, input_ids=ids, use_cache=False))
    assert matrix_work(model, ids) < 0.55 * matrix_work(own(), ids) and cp_kernels.verify(model, input_ids=ids).ok

    model = cp_kernels.parallelize(build(attn_implementation="sdpa"))
    model.set_attn_implementation("halving")
    with pytest.raises(ValueError, match=r"changed to 'halving'.*parallelize again"):
        model(ids)
    assert_same(cp_kernels.parallelize(model)(ids).logits, own()(ids).logits)


def _verify():
    ids = tokens()
    model = cp_kernels.parallelize(build())
    blocks_of(model)[0].mlp.register_forward_hook(_steer)
    report = cp_kernels.verify(model, input_ids=ids, attention_mask=padding(19, left=5))
    assert report.ok and len(report.hooks) == 2 and "hooks: 2 compared" in str(report), report

    # A hook that only looks, and that a fault would give plain rows.
    model = cp_kernels.parallelize(build())
    blocks_of(model)[0].register_forward_hook(lambda *_: None)
    with mock.patch.object(type(parallelism_of(model).adapter), "find_touched", lambda *_: set()):
        report = cp_kernels.verify(model, input_ids=ids)
    assert not report.ok and max(report.outputs.values()) < report.tolerance < max(report.hooks.values())

    # The reference has the model's own attention, so it does not share a fault of ours.
    for name, module in ((LLAMA, interface), (zoo.FLUX, backend)):
        model = cp_kernels.parallelize(make(name))
        with mock.patch.object(module, "attention", lambda *args, **kwargs: 2 * cp_kernels.attention(*args, **kwargs)):
            assert not cp_kernels.verify(model, **inputs_of(name)).ok
        assert cp_kernels.verify(model, **inputs_of(name)).ok

    torch.manual_seed(0)  # with a channel in each group, the biases before a norm have no gradient but rounding
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    unet = UNet2DConditionModel(**blocks, block_out_channels=[16], norm_num_groups=16, cross_attention_dim=8)
    inputs = {"sample": torch.randn(1, 4, 16, 16), "timestep": 3, "encoder_hidden_states": torch.randn(1, 7, 8)}
    report = cp_kernels.verify(cp_kernels.parallelize(unet), **inputs)
    assert report.ok, report


def test_verify_cannot_be_fooled():
    run_cases(2, _verify)


def test_hooks():
    cases = _a_loss_that_a_hook_makes, _hooks_that_read_positions, _hooks_on_gradients
    run_cases(2, *cases, _a_hook_that_logs_on_one_rank)


@pytest.mark.parametrize("family", ["gemma2", *extended("llama", "gpt_oss")])
def test_hooks_in_a_decoder_with_documents_padding_and_a_cache(family):
    run_cases(3, partial(_hooks_on_a_decoder_in_each_kind_of_batch, family))


def test_subclasses_forwards_and_caches():
    caches = partial(_step_caches, zoo.FLUX)
    run_cases(2, _subclasses, caches, _a_forward_replaced_on_the_class, _an_attention_function_of_ones_own)


@pytest.mark.extended
def test_kept_states_global_hooks_and_the_caches_of_other_models():
    caches = partial(_step_caches, zoo.WAN, zoo.QWEN)
    run_cases(2, _a_projector_on_kept_states, _a_global_hook_and_a_layer_of_torchs, caches)


def _hooks_in_other_kinds_of_layer():
    def change(model):
        for layer in blocks_of(model):
            layer.post_attention_layernorm.register_forward_hook(_steer)
        next(each for each in blocks_of(model)[0].modules() if isinstance(each, nn.Linear)).register_forward_hook(
            _steer
        )

    for model_type, options in (("mixtral", {"output_router_logits": True}), ("qwen3_5_text", {})):
        script = partial(step, **text_inputs(), use_cache=False, **options)
        assert_same_script(partial(tiny_model, model_type), script, change)


def _under_fsdp():
    model, stock = cp_kernels.parallelize(build()), build()
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    for each in (model, stock):
        kept = []
        blocks_of(each)[0].register_forward_hook(lambda *call, kept=kept: kept.append(call[2]))
        (each(tokens(), labels=tokens()).loss + kept[0].cumsum(1).square().mean()).backward()
    assert_same({name: x.full_tensor() for name, x in gradients_of(model).items()}, gradients_of(stock))


def test_hooks_in_other_kinds_of_layer_and_under_fsdp():
    run_cases(2, _hooks_in_other_kinds_of_layer, _under_fsdp)
