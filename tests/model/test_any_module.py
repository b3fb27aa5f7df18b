"""`parallelize` on modules that no host knows, and on the models of transformers that are no text decoders."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import cp_kernels
from cp_kernels.model.state import parallelism_of
from tests.diffusers_models.compare import assert_same
from tests.drift import by_rank, run_cases
from tests.ecosystem import load, needs_ecosystem
from tests.model.scripts import assert_same_updates, updates
from tests.model.twins import assert_exact_and_split, assert_same_script, matrix_work, step
from tests.transformers_models.tiny import image_inputs, preload, tiny_model
from tests.transformers_models.zoo import build, tokens, transformers

preload("t5", "whisper", "vit", "dinov2", "clip", "llava", "qwen2_5_vl")


class Mixing(nn.Module):
    """Its name says nothing."""

    def __init__(self, width):
        super().__init__()
        self.n_head, self.c_attn, self.c_proj = 4, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, length, width = x.size()
        parts = (part.view(batch, length, self.n_head, -1).transpose(1, 2) for part in self.c_attn(x).split(width, 2))
        return self.c_proj(self.mix(*parts).transpose(1, 2).contiguous().view(batch, length, width))

    def mix(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Block(nn.Module):
    def __init__(self, width, kind):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(width), kind(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width), nn.Dropout(0.0))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, kind=Mixing, reentrant=None, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.wte, self.wpe, self.reentrant = nn.Embedding(61, width), nn.Embedding(256, width), reentrant
        self.h = nn.ModuleList(Block(width, kind) for _ in range(2))
        self.ln_f, self.lm_head = nn.LayerNorm(width), nn.Linear(width, 61, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, idx, targets=None):
        x = self.wte(idx) + self.wpe(torch.arange(idx.size(1)))
        for block in self.h:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        x = self.ln_f(x)
        if targets is None:
            return self.lm_head(x[:, [-1], :]), None
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


def _train_step(model, optimizer, seed):
    ids = tokens(2, 19 + seed, seed)
    model(ids, ids.roll(-1, 1).masked_fill(ids < 9, -1))[1].backward()
    optimizer.step()


def _a_gpt():
    ids = tokens(2, 203)
    for options in ({}, {"ring": 4}, {"ring": 2, "ulysses": 2, "tokens": {"idx": 1}}, {"tokens": {"h.0": 1}}):
        model = assert_exact_and_split(GPT(), ids, ids.roll(-1, 1), parallel=options)
        assert not parallelism_of(model).gathers
    assert parallelism_of(model).grid.ulysses == 4
    for short in (ids[:, :3], ids[:, :9]):
        assert_same(step(model, short), step(GPT(), short))
    assert cp_kernels.verify(model, idx=ids, targets=ids).ok


class Flex(Mixing):
    def mix(self, q, k, v):
        mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 40), None, None, *q.shape[2:3] * 2, "cpu")
        return flex_attention(q, k, v, block_mask=mask)


class ByHand(Mixing):
    def mix(self, q, k, v):
        scores = (q @ k.transpose(-2, -1)) / math.sqrt(k.size(-1))
        return F.softmax(scores.masked_fill(torch.ones(scores.shape[2:]).tril() == 0, -torch.inf), dim=-1) @ v


class FlashAttnFunc(torch.autograd.Function):
    """flash-attn 2's signature, around SDPA."""

    __module__ = "flash_attn.flash_attn_interface"

    @staticmethod
    def forward(ctx, q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic):
        assert q.data_ptr() and window_size == (-1, -1)
        with torch.enable_grad():
            ctx.inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            q, k, v = (x.transpose(1, 2) for x in ctx.inputs)
            q = q if alibi_slopes is None else q * alibi_slopes[:, None, None]
            ctx.out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=softmax_scale).transpose(1, 2)
        return ctx.out.detach()

    @staticmethod
    def backward(ctx, dout):
        return *torch.autograd.grad(ctx.out, ctx.inputs, dout), *[None] * 7


def flash_attn_func(q, k, v, softmax_scale=None, causal=False, alibi_slopes=None):
    return FlashAttnFunc.apply(q, k, v, 0.0, softmax_scale, causal, (-1, -1), 0.0, alibi_slopes, False)


class Flash(Mixing):
    slopes = None

    def mix(self, q, k, v):
        return flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), 0.3, True, self.slopes).transpose(1, 2)


class FlashWithSlopes(Flash):
    slopes = torch.tensor([1.0, 2.0, 3.0, 4.0])


def _other_ways_to_attend():
    ids = tokens(1, 203)
    for kind in (ByHand, Flash):
        assert_exact_and_split(GPT(kind), ids, ids)
    assert_exact_and_split(GPT(FlashWithSlopes), ids, ids, most=1.0)  # an argument with no rule is never dropped
    with torch.no_grad():  # FlexAttention has no backward on a CPU
        model = cp_kernels.parallelize(GPT(Flex))
        assert_same(model(ids, ids)[0], GPT(Flex)(ids, ids)[0])
        assert not parallelism_of(model).gathers


def _torchs_transformer():
    torch.manual_seed(0)
    for batch_first in (True, False):
        stock = nn.Transformer(16, 4, 1, 1, 32, dropout=0.0, batch_first=batch_first)
        source, target = (torch.randn((2, n, 16) if batch_first else (n, 2, 16)) for n in (150, 131))
        masks = {
            "tgt_mask": nn.Transformer.generate_square_subsequent_mask(131),
            "src_key_padding_mask": torch.arange(150) >= torch.tensor([[150], [99]]),
        }
        assert_exact_and_split(stock, source, target, **masks)
    x = torch.randn(140, 2, 16)  # with its weights, which it returns by default
    tokens = {"query": 0, "key": 0, "value": 0}
    assert_exact_and_split(nn.MultiheadAttention(16, 4), x, x, x, parallel={"tokens": tokens})


@pytest.mark.extended
def test_on_four_ranks_each_does_its_share():
    run_cases(4, _a_gpt, _other_ways_to_attend, _torchs_transformer)


def _training():
    right = updates(GPT(), _train_step)
    for wrap in (lambda model: model, DistributedDataParallel, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))):
        assert_same_updates(updates(wrap(cp_kernels.parallelize(GPT())), _train_step), right)
    assert_same_updates(updates(cp_kernels.parallelize(DistributedDataParallel(GPT())), _train_step), right)
    for reentrant in (False, True):
        assert_same_updates(updates(cp_kernels.parallelize(GPT(reentrant=reentrant)), _train_step), right)
    model = cp_kernels.unparallelize(cp_kernels.parallelize(GPT()))
    assert vars(model).keys() == vars(GPT()).keys() and not any(each._forward_pre_hooks for each in model.modules())


def _mixed_precision_and_back():
    model = cp_kernels.parallelize(GPT())
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    unwrapped = accelerator.unwrap_model(
        accelerator.prepare_model(model, evaluation_mode=True), keep_fp32_wrapper=False
    )
    assert_same(step(unwrapped, tokens(), tokens()), step(GPT(), tokens(), tokens()))


def _dropout_under_checkpoints():
    results = []
    for reentrant in (None, False, True):
        model = cp_kernels.parallelize(GPT(reentrant=reentrant))
        for block in model.h:
            block.mlp[-1].p = 0.5
        torch.manual_seed(torch.distributed.get_rank())
        results.append(step(model, tokens(), tokens()))
    for result in (*results[1:], *by_rank(results[0])):
        assert_same(result, results[0])


class Distilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher, self.draft = build(), build("qwen3").requires_grad_(False), GPT()
        self.other, self.scale = build("gpt2"), nn.Linear(61, 1)

    def forward(self, ids):
        logits = [model(ids).logits for model in (self.student, self.teacher, self.other)] + [self.draft(ids, ids)[0]]
        return self.scale(sum(logits)).square().mean()


def _several_models_in_a_wrapper():
    ids = tokens(1, 120)
    model = assert_exact_and_split(Distilling(), ids, most=0.7)  # the heads of three run whole
    assert all(map(parallelism_of, (model.student, model.teacher, model.other, model.draft)))
    assert cp_kernels.verify(model, ids=ids).ok


def _a_call_of_forward():
    for make, inputs in ((lambda: build(auto=transformers.AutoModel), {"input_ids": tokens(1, 120)}), (GPT, {})):
        inputs = inputs or {"idx": tokens(1, 120), "targets": tokens(1, 120)}
        model = assert_same_script(make, lambda each, inputs=inputs: step(Forwarding(each), **inputs))
        assert matrix_work(model.forward, **inputs) < 0.6 * matrix_work(make(), **inputs)


class Forwarding(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model.forward(**inputs)[0]


def _refusals():
    for model, options, kind, message in (
        (nn.Linear(2, 2), {}, NotImplementedError, "has no attention module.*tokens="),
        (nn.Sequential(nn.LSTM(2, 2)), {}, NotImplementedError, "has no attention module"),
        (Mixing(16), {}, NotImplementedError, r"attends in its own forward.*tokens=\{'x': 1\}"),
        (build("mamba"), {}, NotImplementedError, "mix.* tokens outside"),
        (GPT(), {"tokens": {"ids": 1}}, ValueError, r"'ids'.*\(idx, targets\)"),
        (GPT(), {"tokens": {"h": 1}}, ValueError, "nor a submodule that is called"),
        (GPT(), {"tokens": ["idx"]}, ValueError, "must map an argument"),
        (GPT(), {"tokens": {"idx": "1"}}, ValueError, "must map an argument"),
        ("model", {}, TypeError, "needs an nn.Module"),
    ):
        with pytest.raises(kind, match=message):
            cp_kernels.parallelize(model, **options)
    model = cp_kernels.parallelize(GPT(), tokens={"idx": 2})
    with pytest.raises(ValueError, match=r"dim 2 for a tensor of shape \(2, 19\)"):
        model(tokens())
    with pytest.raises(ValueError, match=r"idx.*same whole inputs"):
        cp_kernels.parallelize(GPT())(tokens(seed=torch.distributed.get_rank()))


def _compiled():
    model, ids = cp_kernels.parallelize(GPT(reentrant=False)), tokens()
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same(step(model, ids, ids), step(GPT(), ids, ids))


def test_on_two_ranks():
    run_cases(
        2,
        _training,
        _dropout_under_checkpoints,
        _several_models_in_a_wrapper,
        _a_call_of_forward,
        _refusals,
        _mixed_precision_and_back,
    )


@pytest.mark.extended
def test_a_compiled_module_with_checkpoints():
    run_cases(2, _compiled)


_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_PICTURES = {**_TOWER, "image_size": 30, "patch_size": 2}


def _of_transformers():
    torch.manual_seed(0)
    ids, pixels = tokens(1, 150), torch.randn(1, 3, 30, 30)
    t5 = transformers.T5Config(vocab_size=61, d_model=16, d_kv=4, d_ff=32, num_layers=2, decoder_start_token_id=0)
    sizes = {"d_model": 16, "vocab_size": 61, "num_mel_bins": 8, "max_source_positions": 150, "pad_token_id": 0}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 2, f"{part}_attention_heads": 4, f"{part}_ffn_dim": 32}
    whisper = transformers.WhisperConfig(**sizes, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
    text = {**_TOWER, "vocab_size": 61, "max_position_embeddings": 150, "bos_token_id": 1, "eos_token_id": 2}
    clip = transformers.CLIPConfig(text_config=text, vision_config=_PICTURES)
    for model, inputs in (
        (transformers.T5ForConditionalGeneration(t5), {"input_ids": ids, "labels": ids[:, :99].clone()}),
        (
            transformers.T5EncoderModel(copy.deepcopy(t5)),
            {"input_ids": ids, "attention_mask": (torch.arange(150) < 140)[None]},
        ),
        (transformers.WhisperModel(whisper), {"input_features": torch.randn(1, 8, 300), "decoder_input_ids": ids}),
        (transformers.ViTModel(transformers.ViTConfig(**_PICTURES)), {"pixel_values": pixels}),
        (transformers.Dinov2Model(transformers.Dinov2Config(**_PICTURES)), {"pixel_values": pixels}),
        (transformers.CLIPModel(clip), {"input_ids": ids, "pixel_values": pixels}),
    ):
        parallel = assert_exact_and_split(model.eval(), **inputs)
        if "labels" in inputs:
            assert torch.equal(*(each.generate(ids[:, :9], max_new_tokens=3) for each in (parallel, model)))


def _vision_towers():
    for model_type in ("llava", "qwen2_5_vl"):
        stock = tiny_model(model_type, transformers.AutoModelForImageTextToText)
        inputs, model = image_inputs(stock) | {"use_cache": False}, cp_kernels.parallelize(copy.deepcopy(stock))
        assert_same(step(model, **inputs), step(stock, **inputs))
        tower, rows = next(each for name, each in model.model.named_children() if "vis" in name), []
        last = [each for each in tower.modules() if type(each).__name__.endswith("MLP")][-1]
        with last.register_forward_hook(lambda _, args, x, rows=rows: rows.append((x.local.numel(), x.numel()))):
            model(**inputs)
        assert sum(own for ((own, _),) in by_rank(rows)) == rows[0][1]


@pytest.mark.extended
def test_encoders_with_decoders_and_images():
    run_cases(4, _of_transformers, _vision_towers)


def _timm():
    timm = load("timm")
    torch.manual_seed(0)
    sizes = {"img_size": 32, "patch_size": 2, "embed_dim": 16, "depth": 2, "num_heads": 4, "num_classes": 3}
    for name in ("vit_tiny_patch16_224", "eva02_tiny_patch14_224"):
        stock = timm.create_model(name, **sizes | {"embed_dim": 32})
        stock.set_grad_checkpointing()
        assert_exact_and_split(stock, torch.randn(2, 3, 32, 32))


@pytest.mark.extended
@needs_ecosystem
def test_timm():
    run_cases(4, _timm)
