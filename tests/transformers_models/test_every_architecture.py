"""Every causal language model in the installed transformers is exact or refused, if a tiny one can be built."""

import copy

import pytest
import torch

import cp_kernels
from tests.ranks import make_mesh, run_ranks
from tests.transformers_models.zoo import packed_positions, tokens, transformers

# Each config takes those that it has.
_TINY = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "max_position_embeddings"], 64),
    **dict.fromkeys(["hidden_size", "intermediate_size", "d_model", "n_embd", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim", "decoder_ffn_dim"], 16),
    **dict.fromkeys(["head_dim", "global_head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "hidden_size_per_layer_input"], 8),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "decoder_attention_heads", "n_head"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_hidden_layers", "rotary_dim", "sliding_window"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_topk", "moe_k", "decoder_layers", "n_layer"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "n_shared_experts", "H_cycles", "L_cycles"], 1),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "num_kv_shared_layers"], 0),
    **dict.fromkeys(["initializer_range", "init_std"], 0.3),
    "is_decoder": True,
}


def _tiny_model(model_type):
    """None if these sizes do not suit the architecture."""
    try:
        default = transformers.AutoConfig.for_model(model_type)
        default = default if default.is_encoder_decoder else default.get_text_config()
        config = type(default)(**{name: size for name, size in _TINY.items() if hasattr(default, name)})
        with torch.device("meta"):
            if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 3e7:
                return None
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        model(tokens(), use_cache=False)
    except Exception:
        return None
    return model


def _error(model, reference):
    ids, valid = tokens(2, 24), torch.arange(24) >= torch.tensor([[0], [5]])
    errors = []
    for inputs in ({}, {"attention_mask": valid.long()}, {"position_ids": packed_positions([7, 17])}, {"labels": ids}):
        result, right = (each(input_ids=ids, use_cache=False, **inputs)[0] for each in (model, reference))
        if "attention_mask" in inputs:
            result, right = result[valid], right[valid]
        errors.append((result - right).norm() / right.norm())
    return torch.stack(errors).max().item()


@torch.no_grad()
def _survey():
    mesh, errors, refused = make_mesh(ring=2), {}, []
    for model_type in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if (reference := _tiny_model(model_type)) is not None:
            try:
                errors[model_type] = _error(cp_kernels.parallelize(copy.deepcopy(reference), mesh=mesh), reference)
            except NotImplementedError:
                refused.append(model_type)
    return errors, refused


@pytest.mark.slow
def test_exact_or_refused():
    errors, refused = run_ranks(2, _survey, timeout=580)[0]
    print(f"{len(errors)} exact, {len(refused)} refused")
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
    assert len(errors) > 80
