"""A tiny random model of any type in transformers, with its windows, chunks and thresholds small enough to matter."""

import copy
import inspect

import torch
import torch.distributed as dist

import cp_kernels
from tests.transformers_models.zoo import transformers

AUTO = {
    "causal": transformers.AutoModelForCausalLM,
    "image-text": transformers.AutoModelForImageTextToText,
    "masked": transformers.AutoModelForMaskedLM,
}
IMAGE_TOKEN, LENGTH = 62, 29
_WIDTH, _IMAGE, _PATCH = 32, 16, 4


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# Each config takes those that it has.
_TEXT = {
    **_each(64, "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions"),
    **_each(_WIDTH, "hidden_size intermediate_size d_model n_embd word_embed_proj_dim embedding_size"),
    **_each(16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp"),
    **_each(16, "ffn_dim decoder_ffn_dim encoder_ffn_dim moe_shared_expert_intermediate_size expert_ffn_hidden_size"),
    **_each(16, "dff ffn_hidden_size dense_intermediate_size prefix_dense_intermediate_size"),
    **_each(8, "head_dim global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim swa_head_dim"),
    **_each(8, "kv_lora_rank q_lora_rank hidden_size_per_layer_input laurel_rank"),
    **_each(4, "num_attention_heads decoder_attention_heads encoder_attention_heads n_head swa_num_attention_heads"),
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim"),
    **_each(4, "num_hidden_layers"),
    **_each(2, "num_key_value_heads swa_num_key_value_heads decoder_layers encoder_layers n_layer num_layers"),
    **_each(2, "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts zero_expert_num"),
    **_each(1, "n_group topk_group first_k_dense_replace n_shared_experts H_cycles L_cycles"),
    **_each(0, "pad_token_id bos_token_id eos_token_id"),
    **_each(0.3, "initializer_range init_std"),
    "attention_multiplier": 8**-0.5,  # as in every other model
    # What a rank's own length would get wrong.
    **_each(5, "sliding_window attention_chunk_size floor_scale"),
    **_each(6, "local_attention"),
    **_each(2, "num_kv_shared_layers"),
    # Mixers: groups that ranks share, and chunks that end inside the sequence.
    **_each(2, "linear_num_key_heads n_groups mamba_n_groups mamba_ngroups"),
    **_each(4, "linear_num_value_heads linear_num_heads mamba_num_heads mamba_n_heads n_mamba_heads"),
    **_each(8, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size"),
    **_each(8, "mamba_chunk_size chunk_size"),
    **_each(16, "mamba_d_head mamba_head_dim mamba_headdim"),
    **_each(64, "mamba_d_ssm"),
}
_TOWER = {
    **_each(_WIDTH, "hidden_size intermediate_size embed_dim out_hidden_size projection_dim output_dim mlp_dim"),
    **_each(_WIDTH, "vision_output_dim projector_input_dim projector_output_dim text_hidden_size d_model"),
    **_each(2, "num_hidden_layers depth num_layers num_attention_heads num_heads num_key_value_heads"),
    **_each(16, "head_dim global_head_dim num_position_embeddings position_embedding_size num_patches"),
    "image_size": _IMAGE,
    "patch_size": _PATCH,
    "pooling_kernel_size": 2,
    "window_size": 8,
    "deepstack_visual_indexes": [0, 1],
    "fullatt_block_indexes": [1],
    "initializer_range": 0.1,
}
_COMPOSITE = {
    **_each(IMAGE_TOKEN, "image_token_id image_token_index"),
    **_each(63, "video_token_id video_token_index audio_token_id"),
    **_each(61, "vision_start_token_id image_start_token_id"),
    **_each(_WIDTH, "projection_dim projector_hidden_size alignment_intermediate_size hidden_size"),
    **_each(64, "vocab_size"),
    **_each(0, "pad_token_id"),
    "mm_tokens_per_image": 4,
    "vision_feature_layer": -1,
}
_CONVOLVED = {"layer_types": ["conv", "full_attention"] * 2}
_TILED = {"image_grid_pinpoints": [[_IMAGE, _IMAGE]]}
# Where a type's defaults would leave a kind of layer out, or its sizes depend on each other.
_BY_TYPE = {
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "bamba": {"attn_layer_indices": [1, 3]},
    "esmc": {"num_key_value_heads": 4},
    "gemma4_text": {"use_bidirectional_attention": "vision"},
    "gemma4_unified_text": {"use_bidirectional_attention": "vision"},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "idefics2_perceiver": {"resampler_n_latents": 4, "resampler_n_heads": 2, "resampler_head_dim": 8},
    "janus_vqgan": {"num_embeddings": 8, "latent_channels": 32, "base_channels": 32, "channel_multiplier": [1]},
    "kimi_k25": {"projection_hidden_size": _WIDTH},
    "kolibri1_1": {"head_dim": 16},
    "lfm2": _CONVOLVED,
    "lfm2_moe": _CONVOLVED,
    "llama4_text": {"layer_types": ["chunked_attention"] * 3 + ["full_attention"]},
    "llama4_vision_model": {"intermediate_size": 4 * _WIDTH},
    "llava_next": _TILED,
    "llava_next_video": _TILED,
    "llava_onevision": _TILED,
    "mobilebert": {"intra_bottleneck_size": 16, "embedding_size": 16, "normalization_type": "layer_norm"},
    "muse_glimmer": {"out_hidden_size": 4 * _WIDTH},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 61},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 61},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type, **overrides):
    return _shrunk(transformers.AutoConfig.for_model(model_type), True, overrides)


def _shrunk(default, is_text, overrides):
    parts = {name: part for name in default.sub_configs if (part := getattr(default, name, None)) is not None}
    if getattr(default, "vision_config", False) is None:  # it is optional
        parts["vision_config"] = default.sub_configs["vision_config"]()
    text = default.get_text_config()
    is_composite = is_text and any(part is text for part in parts.values())
    sizes = _COMPOSITE if is_composite else _TEXT if is_text else _TOWER
    has = {*default.to_dict(), *default.attribute_map}
    settings = {name: size for name, size in sizes.items() if name in has}
    for name in settings.keys() & {"image_size", "patch_size"}:
        if isinstance(getattr(default, name), list | tuple):
            settings[name] = [settings[name]] * 2
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = 4  # latent attention has K/V for each head
    if is_text and not is_composite:
        settings |= _layers_of_each_kind(default) | _positions(default)
    settings |= _BY_TYPE.get(default.model_type, {})
    for name, part in parts.items():
        settings[name] = _shrunk(part, is_composite and part is text, overrides if part is text else {})
    return type(default)(**settings | ({} if is_composite else overrides))


def _layers_of_each_kind(default):
    """Twice, so that a later layer can share an earlier one's K/V."""
    found = {}
    for name in ("layer_types", "mlp_layer_types"):
        kinds = list(dict.fromkeys(default.to_dict().get(name) or ()))
        if 1 < len(kinds) <= 4:
            found[name] = (kinds * 4)[:4]
    if "use_sliding_window" in default.to_dict() and "max_window_layers" in default.to_dict():
        found |= {"use_sliding_window": True, "max_window_layers": 2}
    return found


def _positions(default):
    rope = dict(default.to_dict().get("rope_parameters") or {})
    small = {"original_max_position_embeddings": 8, "mrope_section": [2, 1, 1]}
    if "qk_rope_head_dim" in default.to_dict():
        small["partial_rotary_factor"] = 0.5
    changed = {name: value for name, value in small.items() if name in rope}
    return {"rope_parameters": rope | changed} if changed else {}


def tiny_model(model_type, auto=transformers.AutoModelForCausalLM, **overrides):
    is_either = "is_decoder" in transformers.AutoConfig.for_model(model_type).to_dict()
    config = tiny_config(model_type, **({"is_decoder": auto is AUTO["causal"]} if is_either else {}) | overrides)
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > 2e7:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for module in model.modules():
        _fit_rotary_sections(module)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.any():  # a zero gate would hide what it gates
                parameter.normal_(std=0.2)
    return model


def _fit_rotary_sections(module):
    """The defaults divide a full-sized head among time, height and width."""
    if isinstance(getattr(module, "mrope_section", None), list | tuple) and hasattr(module, "inv_freq"):
        third = len(module.inv_freq) // 3
        module.mrope_section = [len(module.inv_freq) - 2 * third, third, third]


def text_inputs(length=LENGTH):
    return {"input_ids": torch.randint(1, 60, (2, length), generator=torch.Generator().manual_seed(0))}


def image_inputs(model):
    """Two rows with an image each, in other places, in the first form that the model takes."""
    takes, failures = inspect.signature(model.forward).parameters, []
    for pixels in _image_forms():
        if pixels.keys() <= takes.keys() or pixels.keys() == {"pixel_values", "image_sizes"}:
            for count in (4, 16, 1, 36, 32, 5, 6, 17, 19, 20):
                inputs = {**pixels, **_marked(count, takes)}
                try:
                    _require_seen(model, inputs)
                    return inputs
                except Exception as error:
                    failures.append(f"{type(error).__name__}: {error}")
                    if "token" not in str(error):
                        break
    raise ValueError(f"it takes none of the forms of an image: {list(dict.fromkeys(failures))}")


@torch.no_grad()
def _require_seen(model, inputs):
    logits = model(**inputs, use_cache=False).logits
    if torch.equal(logits, model(**inputs | {"pixel_values": -inputs["pixel_values"]}, use_cache=False).logits):
        raise ValueError("the images change nothing")


def _marked(count, takes):
    ids = text_inputs(LENGTH + count - 4)["input_ids"]
    for row, first in enumerate((6, 12)):  # across the borders of 2 and of 3 ranks
        ids[row, first - 1], ids[row, first : first + count] = 61, IMAGE_TOKEN
    marks = {name: (ids == IMAGE_TOKEN).long() for name in ("mm_token_type_ids", "token_type_ids") if name in takes}
    return {"input_ids": ids, **marks}


def _image_forms():
    def pixels(*shape):
        return {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0))}

    side, area = _IMAGE // _PATCH, 3 * _PATCH**2
    sizes, grid = {"image_sizes": torch.tensor([[_IMAGE, _IMAGE]] * 2)}, torch.tensor([[1, side, side]] * 2)
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).expand(2, -1, -1)
    for shape in ((2 * area,), (area,), (3, _PATCH, _PATCH)):
        yield {**pixels(2 * side**2, *shape), "image_grid_thw": grid}
    yield {**pixels(2, side**2, area), "image_position_ids": places}
    yield {**pixels(2, 4, 4 * area), "image_position_ids": places[:, [0, 1, side, side + 1]]}
    yield {
        **pixels(2, side**2, area),
        "spatial_shapes": grid[:, 1:],
        "pixel_attention_mask": torch.ones(2, side**2, dtype=torch.long),
    }
    for shape in ((3, _IMAGE, _IMAGE), (1, 3, _IMAGE, _IMAGE), (2, 3, _IMAGE, _IMAGE)):
        yield pixels(2, *shape)
        yield {**pixels(2, *shape), **sizes}


def tiny_pair(model_type, kind="causal", parallel=None, **overrides):
    """The parallelized model, and a copy that this package has not touched."""
    reference = tiny_model(model_type, AUTO.get(kind, kind), **overrides)
    return cp_kernels.parallelize(copy.deepcopy(reference), **(parallel or {"ring": dist.get_world_size()})), reference


def preload(*model_types):
    """Before the ranks fork, so that each does not pay for the import."""
    for model_type in model_types:
        transformers.MODEL_MAPPING[type(transformers.AutoConfig.for_model(model_type))]
