"""Language models, each on a prefill that keeps no cache."""

from typing import Any

import torch

from benchmarks.zoo.building import Builder, Built, entry


def _decoder(
    make: Builder,
    hidden: Any,
    inner: Any,
    heads: Any,
    kv: Any,
    head: Any,
    vocab: Any,
    layers: Any = 4,
    tiny_layers: Any = 2,
) -> Any:
    return {
        "hidden_size": make.size(hidden, 64),
        "intermediate_size": make.size(inner, 128),
        "num_attention_heads": make.size(heads, 2),
        "num_key_value_heads": make.size(kv, 1),
        "head_dim": make.size(head, 32),
        "vocab_size": make.size(vocab, 128),
        "num_hidden_layers": make.size(make.depth or layers, tiny_layers),
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def _lm(make: Builder, family: Any, config_name: Any = None, **config: Any) -> Any:
    model = make.transformers(family + "ForCausalLM", config_name or family + "Config", **config)
    ids = make.ids(config["vocab_size"], 1, make.size(2048, 24))
    return model, lambda: model(ids, use_cache=False, logits_to_keep=16).logits


@entry("qwen3-4b")  # also the text encoder of Z-Image and FLUX.2 Klein
def qwen3_4b(make: Builder) -> Built:
    return _lm(make, "Qwen3", **_decoder(make, 2560, 9728, 32, 8, 128, 151936))


@entry("qwen3.5-9b")
def qwen3_5_9b(make: Builder) -> Built:
    rope = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": make.size([11, 11, 10], [2, 1, 1]),
    }
    kinds = ["linear_attention"] * make.size(3, 1) + ["full_attention"]
    return _lm(
        make,
        "Qwen3_5",
        "Qwen3_5TextConfig",
        **_decoder(make, 4096, 12288, 16, 4, 256, 248320),
        rope_parameters=rope,
        layer_types=kinds * make.size((make.depth or 4) // 4, 1),
        linear_key_head_dim=make.size(128, 16),
        linear_value_head_dim=make.size(128, 16),
        linear_num_key_heads=make.size(16, 2),
        linear_num_value_heads=make.size(32, 4),
    )


@entry("qwen3-30b-a3b")
def qwen3_30b_a3b(make: Builder) -> Built:
    return _lm(
        make,
        "Qwen3Moe",
        **_decoder(make, 2048, 6144, 32, 4, 128, 151936),
        moe_intermediate_size=make.size(768, 32),
        num_experts=make.size(128, 4),
        num_experts_per_tok=make.size(8, 2),
        norm_topk_prob=True,
    )


@entry("gpt-oss-20b")  # in bf16, not MXFP4
def gpt_oss_20b(make: Builder) -> Built:
    return _lm(
        make,
        "GptOss",
        **_decoder(make, 2880, 2880, 64, 8, 64, 201088),
        num_local_experts=make.size(32, 4),
        num_experts_per_tok=make.size(4, 2),
        sliding_window=make.size(128, 8),
    )


@entry("gemma3-4b")
def gemma3_4b(make: Builder) -> Built:
    return _lm(
        make,
        "Gemma3",
        "Gemma3TextConfig",
        **_decoder(make, 2560, 10240, 8, 4, 256, 262208),
        sliding_window=make.size(1024, 8),
        layer_types=["sliding_attention"] * make.size(3, 1) + ["full_attention"],
    )


@entry("gemma4-e4b")
def gemma4_e4b(make: Builder) -> Built:
    return _lm(
        make,
        "Gemma4",
        "Gemma4TextConfig",
        **_decoder(make, 2560, 10240, 8, 2, 256, 262144),
        sliding_window=make.size(512, 8),
        layer_types=["sliding_attention"] * make.size(3, 1) + ["full_attention"],
        global_head_dim=make.size(512, 64),
        vocab_size_per_layer_input=make.size(262144, 128),
        hidden_size_per_layer_input=make.size(256, 16),
        final_logit_softcapping=30.0,
    )


@entry("deepseek-v3")  # 32 of its 256 experts; one dense layer and two of experts
def deepseek_v3(make: Builder) -> Built:
    config = _decoder(make, 7168, 18432, 128, 128, 64, 129280, layers=3)
    del config["head_dim"]
    config["num_key_value_heads"] = config["num_attention_heads"]
    return _lm(
        make,
        "DeepseekV3",
        **config,
        moe_intermediate_size=make.size(2048, 32),
        n_routed_experts=make.size(32, 8),
        n_group=make.size(8, 2),
        topk_group=make.size(4, 1),
        num_experts_per_tok=make.size(8, 2),
        first_k_dense_replace=1,
        kv_lora_rank=make.size(512, 16),
        q_lora_rank=make.size(1536, 32),
        qk_rope_head_dim=make.size(64, 16),
        qk_nope_head_dim=make.size(128, 16),
        v_head_dim=make.size(128, 16),
    )


@entry("granite4-h-micro")  # eager's scan takes many GiB, so 1,024 tokens
def granite4_h_micro(make: Builder) -> Built:
    config = _decoder(make, 2048, 8192, 32, 8, 64, 100352)
    del config["head_dim"]
    model = make.transformers(
        "GraniteMoeHybridForCausalLM",
        "GraniteMoeHybridConfig",
        **config,
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=make.size(8192, 128),
        mamba_n_heads=make.size(64, 4),
        mamba_d_head=make.size(64, 32),
        mamba_d_state=make.size(128, 8),
        mamba_chunk_size=make.size(256, 8),
        layer_types=["mamba"] * make.size(3, 1) + ["attention"],
        residual_multiplier=0.22,
        embedding_multiplier=12.0,
        logits_scaling=8.0,
        position_embedding_type="nope",
    )
    ids = make.ids(config["vocab_size"], 1, make.size(1024, 24))
    return model, lambda: model(ids, use_cache=False, logits_to_keep=16).logits


@entry("qwen3-vl-8b")  # one 1024x1024 image within 2,048 tokens
def qwen3_vl_8b(make: Builder) -> Built:
    text = _decoder(make, 4096, 12288, 32, 8, 128, 151936)
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_interleaved": True,
        "mrope_section": make.size([24, 20, 20], [6, 5, 5]),
    }
    vision = {
        "depth": make.size(4, 2),
        "hidden_size": make.size(1152, 64),
        "intermediate_size": make.size(4304, 128),
        "num_heads": make.size(16, 2),
        "out_hidden_size": make.size(4096, 64),
        "deepstack_visual_indexes": [1],
        "patch_size": make.size(16, 4),
    }
    top, side = text["vocab_size"], make.size(64, 4)
    model = make.transformers(
        "Qwen3VLForConditionalGeneration",
        "Qwen3VLConfig",
        text_config=text,
        vision_config=vision,
        image_token_id=top - 1,
        video_token_id=top - 2,
        vision_start_token_id=top - 3,
        vision_end_token_id=top - 4,
    )
    ids, n = make.ids(top - 4, 1, make.size(2048, 24)), side**2 // 4
    ids[0, 3], ids[0, 4 : 4 + n], ids[0, 4 + n] = top - 3, top - 1, top - 4
    inputs = {
        "input_ids": ids,
        "pixel_values": make.randn(side**2, 6 * make.size(16, 4) ** 2),
        "mm_token_type_ids": (ids == top - 1).int(),
        "image_grid_thw": torch.tensor([[1, side, side]], device=make.device),
    }
    return model, lambda: model(**inputs, use_cache=False, logits_to_keep=16).logits
