"""The model types of transformers whose own code is exact on plain tensors of a rank's tokens.

Any other runs on sharded tensors, which is as exact and takes more host time. `make test-extended` and `make test-slow`
between them compare each of these with its unsharded self.
"""

ON_ROWS = frozenset(
    """
    afmoe apertus apertus1p5_text arcee aria aria_text axk1 aya_vision bailing_hybrid bamba bart beam bert
    bert-generation bigbird_pegasus biogpt bitnet blenderbot blenderbot-small blip-2 camembert codegen cohere cohere2
    cohere2_moe cohere2_vision cosmos3_edge cosmos3_omni ctrl cwm data2vec-text deepseek_v2 deepseek_v3 deepseek_vl
    diffllama distilbert dory dots1 electra emu3 emu3_text_model ergo ernie ernie4_5 ernie4_5_moe esm esmc eurobert
    exaone exaone4 exaone4_5 exaone_moe falcon_h1 flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text
    gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm46v glm4_moe glm4_moe_lite glm4v glm4v_moe glm_ocr
    glmga got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoe_swa
    granitemoehybrid granitemoeshared gte helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax
    hyperclovax_vision_v2 idefics2 idefics3 internlm3 internvl iquestcoder jais2 janus jetmoe jina_embeddings_v3
    kimi_k25 kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl lighton_ocr llama llama4
    llama4_text llava llava_next llava_next_video llava_onevision llava_onevision1_5 longcat_flash marian mbart mellum
    mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl minimax_m3_vl_text ministral ministral3 mistral
    mistral3 mixtral mllama mllama_text_model mobilebert modernbert modernbert-decoder modernvbert moshi
    moss_transcribe_diarize muse_glimmer nanochat nemotron nemotron_h nomic_bert olmo olmo2 olmo3 olmo_hybrid olmoe opt
    ovis2 paddleocr_vl paligemma param2moe pegasus persimmon phi phi3 phimoe plbart pp_chart2table qianfan_ocr qwen2
    qwen2_5_omni_thinker qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe
    qwen3_next qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe roberta roberta-prelayernorm roc_bert sarvam_mla sarvam_moe
    seed_oss shieldgemma2 smollm3 smolvlm solar_open stablelm starcoder2 step3p7 ultrabert ultravbert vaultgemma
    video_llava vipllava whisper xlm-roberta xlm-roberta-xl xmod youtu zamba2
    """.split()  # noqa: SIM905
)
