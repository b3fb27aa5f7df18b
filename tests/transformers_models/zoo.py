"""Tiny random language models, and their comparison with transformers' own attention on one process."""

import copy
import importlib

import pytest
import torch

import cp_kernels
from cp_kernels.integrations.transformers.lazy_logits import FUSED, LazyLogits
from cp_kernels.sharded_tensor import ShardedTensor
from tests.shares import sum_shares
from tests.tolerance import rounding_floor

transformers = pytest.importorskip("transformers")

VOCABULARY = 61
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.3,  # sharp attention, so that a wrong key or position shows
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": _SIZES,
    "qwen3": _SIZES,
    "mistral": {**_SIZES, "sliding_window": 5},
    "gemma2": {**_SIZES, "sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 5},
    "gpt_oss": {**_SIZES, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {
        **{name: _SIZES[name] for name in ("vocab_size", "initializer_range", "bos_token_id", "eos_token_id")},
        "n_embd": 24,
        "n_layer": 2,
        "n_head": 3,
        "attn_pdrop": 0.0,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
    },
}
for _family in FAMILIES:  # before the ranks fork, so that each does not pay for the import
    importlib.import_module(f"transformers.models.{_family}.modeling_{_family}")


def build(family="llama", auto=None, attn_implementation="eager", **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**FAMILIES.get(family, _SIZES), **overrides})
    auto = auto or transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation=attn_implementation).train()


def build_pair(family="llama", parallel=None, **options):
    """The parallelized model, and a copy that this package has not touched."""
    reference = build(family, **options)
    return cp_kernels.parallelize(copy.deepcopy(reference), **(parallel or {"ring": 2})), reference


def tokens(rows=2, length=19, seed=0):
    return torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def packed_positions(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in lengths]) for lengths in rows])


def cache_of(output):
    """As the keyword for the next call. Older releases have another name for it."""
    (name,) = {"cache", "past_key_values"} & set(output.keys())
    return {name: output[name]}


def project(x, valid=None):
    """A loss whose gradient with respect to x is random, and zero at padding."""
    weights = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x)
    return (x * weights if valid is None else x * weights * valid[..., None]).sum()


def assert_close(result, right, name="", floor=0.0):
    atol = max(1e-4 * right.abs().max().item(), floor) if right.numel() else 0
    torch.testing.assert_close(result, right, rtol=0, atol=atol, msg=lambda message: f"{name}: {message}")


def assert_same_gradients(model, reference):
    """Also clears them."""
    floor = rounding_floor(right.grad for right in reference.parameters())
    for (name, parameter), right in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (parameter.grad is None) == (right.grad is None), name
        if right.grad is not None:
            whole = parameter.grad.full_tensor() if hasattr(parameter.grad, "full_tensor") else parameter.grad
            assert_close(whole, right.grad, name, floor)
    model.zero_grad()
    reference.zero_grad()


def check_logits(model, reference, **inputs):
    """Logits and every gradient. What a padding token computes is unspecified."""
    valid = inputs.get("attention_mask")
    logits, right = model(**inputs).logits, reference(**inputs, use_cache=False).logits
    assert_close(*(x if valid is None else x[valid.bool()] for x in (logits, right)), "logits")
    for x in (logits, right):
        project(x, valid).backward()
    sum_shares(model)
    assert_same_gradients(model, reference)


def is_unread(logits):
    """Whether they were left out, or wait to be computed or gathered."""
    return (
        logits is None
        or logits is FUSED
        or isinstance(logits, ShardedTensor)
        or (isinstance(logits, LazyLogits) and not logits.compute.cache_info().currsize)
    )


def check_loss(model, reference, **inputs):
    output, right = model(**inputs), reference(**inputs, use_cache=False)
    assert is_unread(output.logits)
    torch.testing.assert_close(output.loss, right.loss)
    output.loss.backward()
    right.loss.backward()
    sum_shares(model)
    assert_same_gradients(model, reference)
