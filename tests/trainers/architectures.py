"""Tiny versions of transformers' architectures."""

import torch
import transformers

#: Language models, and then some that see. Those that the sizes below do not fit are left out, and
#: so is Youtu, whose own loader overwrites a row of its embedding.
_KINDS = """
afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba bart beam bert
bert-generation big_bird bigbird_pegasus biogpt bitnet blenderbot blenderbot-small bloom camembert
codegen cohere cohere2 cohere2_moe cpmant ctrl cwm data2vec-text deepseek_v2 deepseek_v3
deepseek_v32 deepseek_v4 diffllama doge dory dots1 dots3_note_text electra ergo ernie ernie4_5
ernie4_5_moe exaone exaone4 exaone_moe falcon falcon_h1 falcon_mamba flex_olmo flint fuyu gemma
gemma2 gemma3 gemma3_text gemma4 gemma4_text gemma4_unified gemma4_unified_assistant
gemma4_unified_text git glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa got_ocr2 gpt-sw3 gpt2
gpt_bigcode gpt_neox gpt_neox_japanese gpt_oss gptj granite granite_swa granitemoe granitemoe_swa
granitemoehybrid granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4
hyperclovax inkling2_loop_text inkling2_text inkling_text internlm3 iquestcoder jais2 jamba jetmoe
kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4 llama4_text longcat_flash
mamba mamba2 marian mbart megatron-bert mellum mimo_v2_flash minicpm3 minicpm5_moe minimax
minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral mllama modernbert-decoder moshi
moss_transcribe_diarize mpt mvp nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe
openai-gpt opt param2moe pegasus persimmon phi phi3 phimoe prophetnet qwen2 qwen2_moe qwen3 qwen3_5
qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen4 qwen4_exp qwen4_exp_text
qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma rembert roberta roberta-prelayernorm roc_bert
roformer rwkv sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 trocr
vaultgemma xglm xlm-roberta xlm-roberta-xl xlnet xlstm xmod qwen2_vl qwen2_5_vl qwen3_vl
qwen3_vl_moe llava llava_next mistral3 internvl paligemma idefics3 smolvlm glm4v glm4v_moe kimi_k25
minimax_m3_vl cosmos3_omni
"""
KINDS = _KINDS.split()

#: Each config takes those of these that it has.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embed_dim", "out_hidden_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth"], 2),
    **dict.fromkeys(["num_attention_heads", "n_head", "num_heads", "n_heads"], 4),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "ffn_hidden_size", "d_ff", "n_inner"], 48),
    **dict.fromkeys(["intermediate_size_mlp", "dense_intermediate_size"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 24),
    **dict.fromkeys(["shared_intermediate_size", "moe_shared_expert_intermediate_size"], 24),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"], 2),
    **dict.fromkeys(["n_group", "topk_group", "n_groups", "n_shared_experts"], 1),
    **dict.fromkeys(["first_k_dense_replace", "num_dense_layers", "mamba_n_groups"], 1),
    **dict.fromkeys(["head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"], 4),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "o_lora_rank", "index_head_dim"], 16),
    **dict.fromkeys(["state_size", "mamba_d_state", "ssm_state_size", "rotary_dim"], 8),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "mamba_d_head", "mamba_head_dim"], 8),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"], 96),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    **dict.fromkeys(["max_position_embeddings", "n_positions"], 64),
    "num_key_value_heads": 2,
    "index_n_heads": 4,
    "mamba_d_ssm": 64,
}
LATENT = {"num_key_value_heads": 4}
HYBRID = {"num_hidden_layers": 4}
PARTICULAR = {
    "mamba2": {"num_heads": 8},
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "kimi_linear"], HYBRID),
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "qwen3_vl_moe_text": {"num_experts": 4},
}


def _shrunk(config):
    own = config.to_dict()
    sizes = {key: size for key, size in SMALL.items() if key in own}
    # Lists have an entry for each layer, and follow from the other sizes.
    sizes = {key: size for key, size in sizes.items() if not isinstance(own[key], list)}
    sizes |= LATENT if "kv_lora_rank" in own else {}
    for key in config.sub_configs:
        if isinstance(inner := getattr(config, key, None), transformers.PreTrainedConfig):
            sizes[key] = _shrunk(inner) | {"model_type": inner.model_type}
    return sizes | PARTICULAR.get(config.model_type, {})


def maker_of(kind):
    sees = "vision_config" in transformers.CONFIG_MAPPING[kind].sub_configs
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def tiny(kind, seed=0, **changes):
    sizes = _shrunk(transformers.AutoConfig.for_model(kind)) | changes
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with torch.device("meta"):
        size = maker_of(kind).from_config(config).num_parameters()
    assert size < 2e7, f"{kind} has not been shrunk"
    torch.manual_seed(seed)
    return maker_of(kind).from_config(config, dtype=torch.float32).eval()
