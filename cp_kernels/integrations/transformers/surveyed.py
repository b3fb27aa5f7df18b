"""The model types of transformers, by what a tiny random one did on two ranks against its unsharded self.

`python -m tests.transformers_models.survey` prints the table, and `make test-extended` holds it to the release below.
"""

VERSION = "5.27"
_TABLE = {
    "causal": {
        "exact": """
            afmoe apertus apertus1p5_text arcee aria_text axk1 bailing_hybrid bamba bart beam bert bert-generation
            bigbird_pegasus biogpt bitnet blenderbot blenderbot-small camembert codegen cohere cohere2 cohere2_moe ctrl
            cwm data2vec-text deepseek_v2 deepseek_v3 diffllama dory dots1 electra emu3 ergo ernie ernie4_5 ernie4_5_moe
            exaone exaone4 exaone_moe falcon_h1 flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4
            gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite got_ocr2 gpt-sw3 gpt2
            gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoehybrid
            granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder
            jais2 jetmoe kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4 llama4_text longcat_flash
            marian mbart mellum mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl_text ministral ministral3
            mistral mixtral mllama modernbert-decoder moshi moss_transcribe_diarize nanochat nemotron nemotron_h olmo
            olmo2 olmo3 olmo_hybrid olmoe opt param2moe pegasus persimmon phi phi3 phimoe plbart qwen2 qwen2_moe qwen3
            qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next roberta roberta-prelayernorm roc_bert
            sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 vaultgemma whisper xlm-roberta
            xlm-roberta-xl xmod youtu zamba2
        """,
        "not buildable": """
            blt cohere_compass_text dbrx gemma3n gemma4_assistant gemma4_unified_assistant musicgen musicgen_melody
            qwen4_exp qwen4_exp_text reformer
        """,
        "refused": """
            axk2 big_bird bloom cpmant deepseek_v32 deepseek_v4 doge dots3_note dots3_note_text falcon falcon_mamba git
            glm_moe_dsa gpt_neo gpt_neox_japanese hy_v4 inkling2_loop_text inkling2_text inkling_text jamba kolibri1_1
            mamba mamba2 megatron-bert minimax mpt mvp openai-gpt phi4_multimodal prophetnet qwen4 qwen4_moe
            qwen4_moe_text qwen4_text recurrent_gemma rembert roformer rwkv trocr xglm xlm xlnet xlstm zamba zaya
        """,
    },
    "image-text": {
        "exact": """
            aria aya_vision blip-2 cohere2_vision cosmos3_edge cosmos3_omni deepseek_vl exaone4_5 gemma3 gemma4
            gemma4_unified glm46v glm4v glm4v_moe glm_ocr glmga got_ocr2 hyperclovax_vision_v2 idefics2 idefics3
            internvl janus kimi_k25 lfm2_vl lfm3_vl lighton_ocr llama4 llava llava_next llava_next_video llava_onevision
            llava_onevision1_5 minimax_m3_vl mistral3 muse_glimmer ovis2 paddleocr_vl paligemma pp_chart2table
            qianfan_ocr qwen2_5_omni_thinker qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_omni_moe_thinker qwen3_vl
            qwen3_vl_moe shieldgemma2 smolvlm step3p7 video_llava vipllava
        """,
        "not buildable": """
            apertus1p5 chameleon cohere_compass deepseek_ocr2 deepseek_vl_hybrid diffusion_gemma emu3 ernie4_5_vl_moe
            evolla fast_vlm fuyu gemma3n granite4_vision granite_docling hunyuan_vl inkling2 inkling2_loop
            inkling_mm_model instructblip instructblipvideo kosmos-2 kosmos-2.5 minicpm_ocr minicpmv4_6 minicpmv4_7
            mistral4 mllama molmo2 molmo3 muse_spark nemotron_h_omni ovis2_5 perception_lm qwen4_exp video_llama_3
        """,
        "refused": """
            blip dots3_note florence2 git glm5_next hy_v4_vl idefics mistral_large4 pi0 pi05 pix2struct pp_formulanet
            qwen4 qwen4_moe t5gemma2 udop unlimited_ocr vision-encoder-decoder
        """,
    },
    "masked": {
        "exact": """
            bert camembert data2vec-text distilbert electra ernie esm esmc eurobert gte jina_embeddings_v3 mobilebert
            modernbert modernvbert nomic_bert roberta roberta-prelayernorm roc_bert ultrabert ultravbert xlm-roberta
            xlm-roberta-xl xmod
        """,
        "not buildable": """
            neomme
        """,
        "refused": """
            albert bart big_bird convbert deberta deberta-v2 flaubert fnet funnel ibert layoutlm longformer luke mbart
            megatron-bert mpnet mra mvp nystromformer perceiver reformer rembert roformer squeezebert tapas xlm yoso
        """,
    },
}


def types(kind: str, verdict: str) -> list[str]:
    return _TABLE[kind][verdict].split()


def is_exact(model_type: str, is_composite: bool) -> bool:
    """A model with a vision tower must have been exact with its images."""
    with_images = is_composite and any(model_type in names.split() for names in _TABLE["image-text"].values())
    return any(model_type in types(kind, "exact") for kind in (["image-text"] if with_images else _TABLE))
