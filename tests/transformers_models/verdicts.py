"""The model types that the survey does not find exact. `python -m tests.transformers_models.survey` prints them."""

VERSION = "5.27"
_TABLE = {
    "causal": {
        "not buildable": """
            blt cohere_compass_text dbrx dots3_note dots3_note_text gemma3n gemma4_assistant gemma4_unified_assistant
            gpt_neo kolibri1_1 musicgen musicgen_melody qwen4_exp qwen4_exp_text reformer zamba
        """,
        "refused": """
            falcon_mamba jamba mamba mamba2 rwkv xlstm
        """,
    },
    "image-text": {
        "not buildable": """
            apertus1p5 chameleon cohere_compass deepseek_ocr2 deepseek_vl_hybrid diffusion_gemma dots3_note emu3
            ernie4_5_vl_moe evolla fast_vlm florence2 fuyu gemma3n glm5_next granite4_vision granite_docling hunyuan_vl
            idefics inkling2 inkling2_loop inkling_mm_model instructblip instructblipvideo kosmos-2 kosmos-2.5
            minicpm_ocr minicpmv4_6 minicpmv4_7 mistral4 mllama molmo2 molmo3 muse_spark nemotron_h_omni ovis2_5
            perception_lm pi0 pi05 pix2struct pp_formulanet qwen4_exp t5gemma2 udop unlimited_ocr video_llama_3
            vision-encoder-decoder
        """,
    },
    "masked": {
        "not buildable": """
            luke neomme perceiver reformer
        """,
        "refused": """
            fnet longformer
        """,
    },
}


def verdict_on(kind, model_type):
    return next((verdict for verdict, names in _TABLE[kind].items() if model_type in names.split()), "exact")
