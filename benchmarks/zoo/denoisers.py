"""Denoisers, each on one step of a usual image or video."""

from typing import Any

import torch

from benchmarks.zoo.building import Builder, Built, entry


@entry("sd15-unet")
def sd15_unet(make: Builder) -> Built:  # 512x512, with guidance's batch of 2
    tiny = {
        "block_out_channels": (32, 64),
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "attention_head_dim": 2,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    side, text = make.size(64, 8), make.size(768, 32)
    model = make.diffusers(
        "UNet2DConditionModel", sample_size=side, cross_attention_dim=text, **make.size({}, tiny)
    )
    x, t, e = (
        make.randn(2, 4, side, side),
        make.full(500, 2, dtype=torch.float32),
        make.randn(2, make.size(77, 8), text),
    )
    return model, lambda: model(x, t, e).sample


@entry("sdxl-unet")
def sdxl_unet(make: Builder) -> Built:  # 1024x1024, batch 2, full depth
    real = {
        "block_out_channels": (320, 640, 1280),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "addition_time_embed_dim": 256,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    }
    tiny = {
        "block_out_channels": (32, 64),
        "transformer_layers_per_block": (1, 2),
        "layers_per_block": 1,
        "attention_head_dim": (1, 2),
        "addition_time_embed_dim": 8,
        "norm_num_groups": 8,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    side, text, pooled = make.size(128, 8), make.size(2048, 32), make.size(1280, 16)
    model = make.diffusers(
        "UNet2DConditionModel",
        sample_size=side,
        cross_attention_dim=text,
        use_linear_projection=True,
        addition_embed_type="text_time",
        projection_class_embeddings_input_dim=make.size(2816, 64),
        **make.size(real, tiny),
    )
    x, t, e = (
        make.randn(2, 4, side, side),
        make.full(500, 2, dtype=torch.float32),
        make.randn(2, make.size(77, 8), text),
    )
    added = {"text_embeds": make.randn(2, pooled), "time_ids": make.full(1024, 2, 6)}
    return model, lambda: model(x, t, e, added_cond_kwargs=added).sample


def _image_ids(make: Builder, side: Any, axes: Any = 3) -> Any:
    ids = torch.zeros(side, side, axes, device="cpu")
    ids[..., 1], ids[..., 2] = (
        torch.arange(side, device="cpu")[:, None],
        torch.arange(side, device="cpu"),
    )
    return ids.flatten(0, 1).to(make.device, make.dtype)


def _flux_sizes(make: Builder) -> Any:
    return {
        "num_layers": make.size(2, 1),
        "num_single_layers": make.size(4, 1),
        "attention_head_dim": make.size(128, 32),
        "num_attention_heads": make.size(24, 2),
    }


@entry("flux1-dev")
def flux1_dev(make: Builder) -> Built:
    side, n, text, pooled = (
        make.size(64, 4),
        make.size(512, 8),
        make.size(4096, 32),
        make.size(768, 16),
    )
    model = make.diffusers(
        "FluxTransformer2DModel",
        **_flux_sizes(make),
        joint_attention_dim=text,
        guidance_embeds=True,
        pooled_projection_dim=pooled,
        axes_dims_rope=make.size((16, 56, 56), (8, 12, 12)),
    )
    inputs = {
        "hidden_states": make.randn(1, side**2, 64),
        "encoder_hidden_states": make.randn(1, n, text),
        "pooled_projections": make.randn(1, pooled),
        "timestep": make.full(0.5, 1),
        "guidance": make.full(3.5, 1),
        "img_ids": _image_ids(make, side),
        "txt_ids": make.full(0, n, 3),
    }
    return model, lambda: model(**inputs).sample


@entry("flux2-klein-4b")
def flux2_klein_4b(make: Builder, side: int = 64, **depths: int) -> Built:
    side, n, text = make.size(side, 4), make.size(512, 8), make.size(7680, 32)
    model = make.diffusers(
        "Flux2Transformer2DModel",
        **_flux_sizes(make) | make.size(depths, {}),
        joint_attention_dim=text,
        guidance_embeds=False,
        axes_dims_rope=make.size((32,) * 4, (8,) * 4),
    )
    inputs = {
        "hidden_states": make.randn(1, side**2, 128),
        "encoder_hidden_states": make.randn(1, n, text),
        "timestep": make.full(0.5, 1),
        "img_ids": _image_ids(make, side, 4)[None].long(),
        "txt_ids": make.full(0, 1, n, 4, dtype=torch.long),
    }
    return model, lambda: model(**inputs).sample


@entry("flux2-klein-4b-512")  # full depth, at 512 x 512
def flux2_klein_4b_512(make: Builder) -> Built:
    return flux2_klein_4b(make, 32, num_layers=5, num_single_layers=20)


@entry("z-image")
def z_image(make: Builder) -> Built:
    side, heads, text = make.size(128, 8), make.size(30, 2), make.size(2560, 32)
    model = make.diffusers(
        "ZImageTransformer2DModel",
        dim=make.size(3840, 96),
        n_layers=make.size(4, 1),
        n_refiner_layers=1,
        n_heads=heads,
        n_kv_heads=heads,
        cap_feat_dim=text,
        axes_dims=make.size([32, 48, 48], [16, 16, 16]),
        axes_lens=make.size([1536, 512, 512], [128, 32, 32]),
    )
    x, t, e = (
        make.randn(16, 1, side, side),
        make.full(0.5, 1, dtype=torch.float32),
        make.randn(make.size(120, 8), text),
    )
    return model, lambda: model([x], t, [e], return_dict=False)[0][0]


def _qwen_image(make: Builder, images: Any, **more: Any) -> Any:
    side, n, text = make.size(64, 4), make.size(256, 8), make.size(3584, 32)
    model = make.diffusers(
        "QwenImageTransformer2DModel",
        num_layers=make.size(4, 1),
        attention_head_dim=make.size(128, 32),
        num_attention_heads=make.size(24, 2),
        joint_attention_dim=text,
        axes_dims_rope=make.size((16, 56, 56), (8, 12, 12)),
        **more,
    )
    inputs = {
        "hidden_states": make.randn(1, images * side**2, 64),
        "encoder_hidden_states": make.randn(1, n, text),
        "timestep": make.full(0.5, 1),
        "img_shapes": [[(1, side, side)] * images],
    }
    return model, lambda: model(**inputs).sample


@entry("qwen-image")
def qwen_image(make: Builder) -> Built:
    return _qwen_image(make, 1)


def _wan(make: Builder, heads: Any, ffn: Any, channels: Any, grid: Any, per_token: Any) -> Any:
    text, (f, h, w) = make.size(4096, 32), make.size(grid, (2, 4, 8))
    model = make.diffusers(
        "WanTransformer3DModel",
        num_attention_heads=make.size(heads, 2),
        attention_head_dim=make.size(128, 32),
        in_channels=channels,
        out_channels=channels,
        text_dim=text,
        ffn_dim=make.size(ffn, 128),
        num_layers=make.size(4, 1),
    )
    t = make.full(500, *((1, f * h * w // 4) if per_token else (1,)), dtype=torch.float32)
    x, e = make.randn(1, channels, f, h, w), make.randn(1, make.size(512, 8), text)
    return model, lambda: model(x, t, e).sample


@entry("wan2.2-a14b")  # 33 frames of 480x832
def wan2_2_a14b(make: Builder) -> Built:
    return _wan(make, 40, 13824, 16, (9, 60, 104), False)


@entry("ltx-2")
def ltx_2(make: Builder) -> Built:  # 121 frames of 512x768, with audio
    tiny = {
        "num_attention_heads": 2,
        "attention_head_dim": 32,
        "cross_attention_dim": 64,
        "audio_num_attention_heads": 2,
        "audio_attention_head_dim": 16,
        "audio_cross_attention_dim": 32,
    }
    (f, h, w), a, n, text = (
        make.size((16, 16, 24), (2, 2, 4)),
        make.size(126, 6),
        make.size(1024, 8),
        make.size(3840, 32),
    )
    model = make.diffusers(
        "LTX2VideoTransformer3DModel",
        num_layers=make.size(4, 1),
        caption_channels=text,
        rope_type="split",
        **make.size({}, tiny),
    )
    mask = make.full(1, 1, n, dtype=torch.long)
    inputs = {
        "hidden_states": make.randn(1, f * h * w, 128),
        "audio_hidden_states": make.randn(1, a, 128),
        "encoder_hidden_states": make.randn(1, n, text),
        "audio_encoder_hidden_states": make.randn(1, n, text),
        "timestep": make.full(500, 1, dtype=torch.float32),
        "encoder_attention_mask": mask,
        "audio_encoder_attention_mask": mask,
        "num_frames": f,
        "height": h,
        "width": w,
        "audio_num_frames": a,
    }
    return model, lambda: torch.cat([y.flatten() for y in model(**inputs, return_dict=False)])


@entry("sana-1.6b")
def sana_1_6b(make: Builder) -> Built:  # 1024x1024, batch 2
    tiny = {
        "num_attention_heads": 2,
        "num_cross_attention_heads": 2,
        "cross_attention_head_dim": 32,
        "cross_attention_dim": 64,
    }
    side, n, text = make.size(32, 4), make.size(300, 8), make.size(2304, 32)
    model = make.diffusers(
        "SanaTransformer2DModel",
        num_layers=make.size(4, 1),
        caption_channels=text,
        sample_size=side,
        **make.size({}, tiny),
    )
    inputs = {
        "hidden_states": make.randn(2, 32, side, side),
        "encoder_hidden_states": make.randn(2, n, text),
        "timestep": make.full(500, 2),
        "encoder_attention_mask": make.padded(2, n),
    }
    return model, lambda: model(**inputs).sample


@entry("hidream-i1")
def hidream_i1(make: Builder) -> Built:
    side, n, text, pooled, double, single = (
        make.size(128, 8),
        make.size(128, 4),
        make.size(4096, 32),
        make.size(2048, 16),
        make.size(2, 1),
        make.size(2, 1),
    )
    model = make.diffusers(
        "HiDreamImageTransformer2DModel",
        patch_size=2,
        in_channels=16,
        out_channels=16,
        num_layers=double,
        num_single_layers=single,
        attention_head_dim=make.size(128, 32),
        num_attention_heads=make.size(20, 2),
        caption_channels=[text, text],
        text_emb_dim=pooled,
        axes_dims_rope=make.size((64, 32, 32), (16, 8, 8)),
        max_resolution=(side, side),
        llama_layers=list(range(double + single)),
    )
    inputs = {
        "hidden_states": make.randn(1, 16, side, side),
        "timesteps": make.full(500, 1),
        "pooled_embeds": make.randn(1, pooled),
        "encoder_hidden_states_t5": make.randn(1, n, text),
        "encoder_hidden_states_llama3": make.randn(double + single, 1, n, text),
    }
    return model, lambda: model(**inputs).sample


@entry("cogvideox-5b")
def cogvideox_5b(make: Builder) -> Built:  # 49 frames of 480x720
    (f, h, w), n, text, head = (
        make.size((13, 60, 90), (2, 4, 8)),
        make.size(226, 8),
        make.size(4096, 32),
        make.size(64, 32),
    )
    model = make.diffusers(
        "CogVideoXTransformer3DModel",
        num_attention_heads=make.size(48, 2),
        attention_head_dim=head,
        num_layers=make.size(4, 1),
        text_embed_dim=text,
        time_embed_dim=make.size(512, 32),
        max_text_seq_length=n,
        sample_height=h,
        sample_width=w,
        sample_frames=4 * f - 3,
        use_rotary_positional_embeddings=True,
    )
    angles = make.randn(f * h * w // 4, head // 2, dtype=torch.float32).repeat_interleave(2, 1)
    inputs = {
        "hidden_states": make.randn(1, f, 16, h, w),
        "encoder_hidden_states": make.randn(1, n, text),
        "timestep": make.full(500, 1, dtype=torch.long),
        "image_rotary_emb": (angles.cos(), angles.sin()),
    }
    return model, lambda: model(**inputs).sample
