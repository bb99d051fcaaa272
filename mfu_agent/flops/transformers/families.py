"""The transformers families that have a reader: one row for each `model_type`."""

from __future__ import annotations

from dataclasses import replace

from mfu_agent.flops.transformers import patterns
from mfu_agent.flops.transformers.family import (
    FULL,
    INDEXED,
    PARALLEL,
    RECURRENT,
    SLIDING,
    Family,
    always,
    cycle,
    dense_first,
    full_every,
    full_where,
)

_LLAMA = Family()
_FIXED_HEADS = Family(head_dim=False)
_PLAIN = Family(gated=False)
_GPT = Family(gated=False, head_dim=False)
_GPT2 = replace(_GPT, derived={"intermediate_size": patterns.four_times_hidden})
_SWITCHED = {"sliding_window": patterns.switched_window}
_QWEN2 = Family(mixers=patterns.qwen_windows, derived=_SWITCHED)
_QWEN3_MOE = Family(sparse=patterns.qwen_sparse, derived=_SWITCHED)
_QWEN3_5 = Family(
    output_gate="channels",
    recurrent="gated_delta_net",
    mixers=full_every("full_attention_interval", RECURRENT),
    shared_gate=True,
    extra={"full_attention_interval": 4},
)
_DEEPSEEK = Family(sparse=dense_first("first_k_dense_replace"), fixed={"moe_layer_freq": (1,)})
_SPARSE_ATTENTION = replace(_DEEPSEEK, mixers=always(INDEXED))
_GEMMA2 = Family(mixers=full_every(2))
_GEMMA4 = Family(
    "gemma4",
    mixers=full_every(6),
    extra={"global_head_dim": 512, "num_global_key_value_heads": None, "per_layer_config": None},
)
_GRANITE_SWA = Family(mixers=full_every(4, first=0))
_MAMBA = Family(recurrent="mamba1", mixers=always(RECURRENT))
_BERT = Family("encoder", gated=False, head_dim=False, head_transform=True)
# MosaicBERT, Jina and others keep these model types, but their own code often gates the MLP.
_BERT_WITHOUT_OWN_CODE = replace(_BERT, fixed={"auto_map": ({},)})
_MODERNBERT = Family(
    "encoder",
    head_dim=False,
    head_transform=True,
    mixers=full_every("global_attn_every_n_layers", first=0),
    derived={"sliding_window": patterns.modernbert_window},
    extra={"global_attn_every_n_layers": 3, "sliding_window": None},
    fixed={"sparse_prediction": (False,)},
)
_BART = Family("encoder_decoder", gated=False, head_dim=False)

FAMILIES: dict[str, Family] = {
    # Dense decoders.
    **dict.fromkeys(("llama", "ministral", "ministral3", "phi3", "gemma", "granite"), _LLAMA),
    **dict.fromkeys(("olmo", "olmo2", "glm", "glm4", "cohere", "helium", "bitnet"), _LLAMA),
    **dict.fromkeys(("ernie4_5", "exaone", "hunyuan_v1_dense", "hyperclovax"), _LLAMA),
    **dict.fromkeys(("internlm3", "iquestcoder", "seed_oss", "qwen3_vl_text"), _LLAMA),
    **dict.fromkeys(("glm_ocr_text", "paddleocr_vl_text"), _LLAMA),
    **dict.fromkeys(("phi4_multimodal", "granite4_vision_text"), _LLAMA),
    "mistral": Family(extra={"layer_types": None}),  # AutoConfig then loads it as Ministral.
    **dict.fromkeys(("stablelm", "glm4v_text"), _FIXED_HEADS),
    **dict.fromkeys(("apertus", "arcee", "jais2", "nanochat", "nemotron"), _PLAIN),
    **dict.fromkeys(("phi", "starcoder2"), _PLAIN),
    **dict.fromkeys(("gpt_neox", "persimmon", "biogpt", "ctrl", "xglm", "opt"), _GPT),
    **dict.fromkeys(("gpt-sw3", "gptj", "codegen", "openai-gpt"), _GPT2),
    "gpt2": replace(_GPT2, fixed={"attention_head_type": ("multihead",)}),  # SantaCoder's key
    "bloom": replace(_GPT2, extra={"n_embed": None}),
    "mpt": replace(
        _GPT2, fixed={"expansion_ratio": (4,), "attn_config.attn_type": ("multihead_attention",)}
    ),
    "gpt_bigcode": replace(
        _GPT2, derived={**_GPT2.derived, "num_key_value_heads": patterns.multi_query_heads}
    ),
    "falcon": replace(
        _GPT2,
        derived={**_GPT2.derived, "num_key_value_heads": patterns.falcon_kv_heads},
        extra={"n_embed": None},
    ),
    "gpt_neox_japanese": replace(
        _GPT,
        derived={
            "intermediate_size": lambda keys: (
                keys.size("hidden_size") * keys.size("intermediate_multiple_size")
            )
        },
    ),
    # Dense decoders that mix windowed and full layers.
    "gpt_neo": replace(_GPT2, mixers=patterns.gpt_neo_windows),
    **dict.fromkeys(("qwen2", "qwen3"), _QWEN2),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), replace(_QWEN2, head_dim=False)),
    **dict.fromkeys(("gemma2", "vaultgemma"), _GEMMA2),
    "gemma3_text": Family(
        mixers=full_every("sliding_window_pattern"), extra={"sliding_window_pattern": 6}
    ),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), _GEMMA4),
    "cohere2": Family(
        mixers=full_every("sliding_window_pattern"), extra={"sliding_window_pattern": 4}
    ),
    **dict.fromkeys(("cwm", "granite_swa", "granitemoe_swa"), _GRANITE_SWA),
    "exaone4": Family(mixers=patterns.exaone_windows),
    "olmo3": Family(mixers=full_every(4)),
    "smollm3": Family(mixers=patterns.smollm_windows),
    "modernbert-decoder": replace(_MODERNBERT, layout="decoder"),
    # Mixtures of experts.
    **dict.fromkeys(("mixtral", "phimoe", "olmoe", "flex_olmo", "minimax_m2"), _LLAMA),
    **dict.fromkeys(("granitemoe", "granitemoeshared", "solar_open", "aria_text"), _LLAMA),
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe_text"), _QWEN3_MOE),
    **dict.fromkeys(("glm4_moe", "glm4v_moe_text", "param2moe", "sarvam_moe"), _DEEPSEEK),
    "qwen2_moe": replace(_QWEN3_MOE, mixers=patterns.qwen2_moe_windows, shared_gate=True),
    "gpt_oss": _GEMMA2,
    "jetmoe": Family(head_dim=False, routed_attention=True),
    "dbrx": Family(
        head_dim=False,
        extra={
            "attn_config.kv_n_heads": 1,
            "ffn_config.ffn_hidden_size": 3584,
            "ffn_config.moe_num_experts": 4,
            "ffn_config.moe_top_k": 1,
        },
    ),
    "llama4_text": Family(
        mixers=patterns.llama4_chunks,
        sparse=patterns.llama4_sparse,
        derived={"n_shared_experts": lambda keys: 1},
    ),
    "hunyuan_v1_moe": Family(derived={"n_shared_experts": lambda keys: 1}),
    "ernie4_5_moe": Family(sparse=patterns.ernie_sparse),
    "dots1": replace(_DEEPSEEK, mixers=patterns.qwen_windows),
    "exaone_moe": replace(_DEEPSEEK, mixers=patterns.exaone_windows),
    "minicpm5_moe": replace(_DEEPSEEK, output_gate="channels", extra={"first_k_dense_replace": 1}),
    "hy_v3": Family(
        sparse=dense_first(1),
        derived={"n_shared_experts": lambda keys: keys.size("n_shared_experts")},
    ),
    "mellum": Family(mixers=always(FULL)),
    "kolibri1": Family(mixers=full_every(5)),
    "afmoe": Family(
        output_gate="channels",
        mixers=full_every("global_attn_every_n_layers"),
        sparse=dense_first("num_dense_layers"),
    ),
    "cohere2_moe": Family(
        mixers=patterns.cohere_moe_windows,
        sparse=dense_first("first_k_dense_replace"),
        extra={"first_k_dense_replace": 0},
    ),
    "ergo": Family(
        gated=False,
        head_dim=False,
        mixers=full_every("global_attention_every_n_layers"),
        sparse=dense_first("num_dense_blocks"),
    ),
    "beam": Family(
        output_gate="channels",
        mixers=full_where(lambda keys, i, count: (i + 1) % 6 == 0 or i == count - 1),
        sparse=dense_first(3),
    ),
    "flint": Family(
        mixers=full_where(lambda keys, i, count: i < 2 or i % 4 == 1 or i == count - 1),
        sparse=patterns.qwen_sparse,
        extra={"mlp_only_layers": [0, 1]},
    ),
    "laguna": Family(output_gate="heads", mixers=always(FULL), sparse=dense_first(1)),
    "mimo_v2_flash": Family(
        mixers=full_where(lambda keys, i, count: i == 0 or (i + 1) % 6 == 0),
        sparse=dense_first(1),
        derived={
            "sliding_window": patterns.mimo_window,
            "sliding_kv_heads": lambda keys: 2 * keys.size("num_key_value_heads"),
        },
        extra={"sliding_window_size": None},
    ),
    # Latent attention.
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "mistral4", "sarvam_mla"), _DEEPSEEK),
    **dict.fromkeys(("minicpm3", "youtu"), _LLAMA),
    "glm4_moe_lite": Family(sparse=dense_first(1)),
    "axk1": Family(
        sparse=patterns.deepseek_sparse, extra={"first_k_dense_replace": 1, "moe_layer_freq": 1}
    ),
    "deepseek_v32": _SPARSE_ATTENTION,
    "glm_moe_dsa": replace(
        _SPARSE_ATTENTION,
        extra={"index_topk_pattern": None, "index_topk_freq": 1, "index_skip_topk_offset": 2},
    ),
    # State-space models and hybrids.
    **dict.fromkeys(("mamba", "falcon_mamba"), _MAMBA),
    "mamba2": replace(_MAMBA, recurrent="mamba2"),
    "jamba": Family(recurrent="mamba1", mixers=patterns.jamba_mixers, sparse=patterns.jamba_sparse),
    "bamba": Family(
        recurrent="mamba2",
        mixers=full_where(
            lambda keys, i, count: i in (keys.numbers("attn_layer_indices") or ()), RECURRENT
        ),
    ),
    "falcon_h1": Family(recurrent="mamba2", mixers=always(PARALLEL)),
    "granitemoehybrid": Family(recurrent="mamba2", mixers=always(RECURRENT)),
    "nemotron_h": Family(
        gated=False,
        recurrent="mamba2",
        extra={"hybrid_override_pattern": None, "mamba_n_groups": None, "mamba_d_conv": None},
        unused=("sliding_window", "n_shared_experts", "expand"),
    ),
    "qwen3_next": replace(_QWEN3_5, sparse=patterns.qwen_sparse),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _QWEN3_5),
    "lara_mini": Family(
        recurrent="gated_delta_net", mixers=cycle(RECURRENT, SLIDING, RECURRENT, FULL, SLIDING)
    ),
    "olmo_hybrid": Family(
        recurrent="gated_delta_net",
        mixers=full_where(lambda keys, i, count: i % 4 == 3 or i == count - 1 < 3, RECURRENT),
    ),
    "kimi_linear": Family(
        recurrent="kimi_delta",
        mixers=patterns.kimi_mixers,
        sparse=dense_first("first_k_dense_replace"),
        extra={
            "first_k_dense_replace": 1,
            "linear_attn_config.full_attn_layers": None,
            "linear_attn_config.head_dim": None,
            "linear_attn_config.num_heads": None,
            "linear_attn_config.short_conv_kernel_size": None,
        },
    ),
    "minimax": Family(recurrent="lightning", mixers=full_every(2, RECURRENT, first=0)),
    "lfm2": Family(
        recurrent="convolution",
        mixers=patterns.lfm2_mixers,
        derived={"intermediate_size": patterns.lfm2_width},
        extra={"block_ff_dim": None},
    ),
    "lfm2_moe": Family(
        recurrent="convolution",
        mixers=patterns.must_be_listed,
        sparse=dense_first("num_dense_layers"),
    ),
    "recurrent_gemma": Family(
        recurrent="griffin",
        mixers=patterns.griffin_mixers,
        derived={"intermediate_size": lambda keys: keys.size("intermediate_size") // 2},
    ),
    # Encoders.
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "esm"), _BERT_WITHOUT_OWN_CODE),
    **dict.fromkeys(("roberta-prelayernorm", "megatron-bert", "data2vec-text", "ernie"), _BERT),
    **dict.fromkeys(("distilbert", "electra", "mpnet", "xlm-roberta-xl", "camembert"), _BERT),
    "albert": replace(_BERT, fixed={"inner_group_num": (1,)}),
    "jina_embeddings_v3": replace(_BERT, head_dim=True),
    **dict.fromkeys(("nomic_bert", "gte"), Family("encoder", head_transform=True)),
    "eurobert": Family("encoder"),
    "esmc": Family("encoder", head_transform=True),
    "modernbert": _MODERNBERT,
    # Encoder-decoders.
    **dict.fromkeys(("t5", "mt5", "umt5", "bart", "mbart", "pegasus", "plbart"), _BART),
    **dict.fromkeys(("m2m_100", "blenderbot", "blenderbot-small"), _BART),
    "marian": replace(_BART, fixed={"share_encoder_decoder_embeddings": (True,)}),
    "mvp": replace(_BART, fixed={"use_prompt": (False,)}),
}

# Types that ship their own code, for an architecture that transformers has under another name.
SAME_AS = {"kimi_k2": "deepseek_v3"}
