"""Encoders of text, images and sound."""

from typing import Any

import torch

from benchmarks.zoo.building import Builder, Built, entry


def _t5(make: Builder, name: Any, config: Any, vocab: Any) -> Any:
    model = make.transformers(
        name,
        config,
        vocab_size=make.size(vocab, 128),
        d_model=make.size(4096, 64),
        d_kv=make.size(64, 16),
        d_ff=make.size(10240, 128),
        num_layers=make.size(4, 2),
        num_heads=make.size(64, 4),
        feed_forward_proj="gated-gelu",
    )
    ids = make.ids(make.size(vocab, 128), 1, make.size(512, 24))
    return model, lambda: model(ids).last_hidden_state


@entry("t5-xxl")
def t5_xxl(make: Builder) -> Built:
    return _t5(make, "T5EncoderModel", "T5Config", 32128)


def _stack(make: Builder, hidden: Any, inner: Any, heads: Any, layers: Any = 4) -> Any:
    return {
        "hidden_size": make.size(hidden, 64),
        "intermediate_size": make.size(inner, 128),
        "num_attention_heads": make.size(heads, 2),
        "num_hidden_layers": make.size(layers, 2),
    }


@entry("clip-l-text")
def clip_l_text(make: Builder) -> Built:
    model = make.transformers(
        "CLIPTextModel",
        "CLIPTextConfig",
        **_stack(make, 768, 3072, 12),
        vocab_size=make.size(49408, 128),
        hidden_act="quick_gelu",
        bos_token_id=0,
        eos_token_id=2,
    )
    ids = make.ids(make.size(49408, 128), make.size(32, 2), make.size(77, 12))
    return model, lambda: model(ids).last_hidden_state


def _text_batch(make: Builder, model: Any, length: Any) -> Any:
    ids, mask = (
        make.ids(model.config.vocab_size, make.size(32, 2), make.size(length, 12)),
        make.padded(make.size(32, 2), make.size(length, 12)),
    )
    return model, lambda: model(ids, attention_mask=mask).last_hidden_state


@entry("bert-base")  # also MiniLM, BGE, E5 and XLM-R
def bert_base(make: Builder) -> Built:
    model = make.transformers(
        "BertModel", "BertConfig", **_stack(make, 768, 3072, 12), vocab_size=make.size(30522, 128)
    )
    return _text_batch(make, model, 512)


@entry("modernbert-base")
def modernbert_base(make: Builder) -> Built:
    model = make.transformers(
        "ModernBertModel",
        "ModernBertConfig",
        **_stack(make, 768, 1152, 12),
        vocab_size=make.size(50368, 128),
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        cls_token_id=1,
        sep_token_id=2,
        local_attention=make.size(128, 8),
    )
    return _text_batch(make, model, 512)


def _vision(make: Builder, name: Any, config: Any, stack: Any, side: Any, **more: Any) -> Any:
    model = make.transformers(
        name, config, **_stack(make, *stack), image_size=make.size(side, 48), patch_size=16, **more
    )
    x = make.randn(make.size(32, 2), 3, make.size(side, 48), make.size(side, 48))
    return model, lambda: model(pixel_values=x).last_hidden_state


@entry("vit-base")
def vit_base(make: Builder) -> Built:
    return _vision(make, "ViTModel", "ViTConfig", (768, 3072, 12), 224)


@entry("whisper-large-v3-turbo")  # 8 clips of 30 s, and 64 decoder tokens
def whisper_large_v3_turbo(make: Builder) -> Built:
    heads, inner, frames, batch, vocab = (
        make.size(20, 2),
        make.size(5120, 128),
        make.size(1500, 12),
        make.size(8, 2),
        make.size(51866, 128),
    )
    model = make.transformers(
        "WhisperForConditionalGeneration",
        "WhisperConfig",
        d_model=make.size(1280, 64),
        num_mel_bins=128,
        encoder_layers=make.size(4, 2),
        decoder_layers=make.size(make.depth or 4, 1),
        encoder_attention_heads=heads,
        decoder_attention_heads=heads,
        encoder_ffn_dim=inner,
        decoder_ffn_dim=inner,
        vocab_size=vocab,
        max_source_positions=frames,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )
    x, ids = make.randn(batch, 128, 2 * frames), make.ids(vocab, batch, make.size(64, 4))
    return model, lambda: model(x, decoder_input_ids=ids, use_cache=False).logits


@entry("bert-sentence")  # full depth, on one sentence
def bert_sentence(make: Builder) -> Built:
    model = make.transformers(
        "BertModel",
        "BertConfig",
        **_stack(make, 768, 3072, 12, 12),
        vocab_size=make.size(30522, 128),
    )
    ids = make.ids(model.config.vocab_size, 1, 32)
    mask = torch.ones_like(ids)
    return model, lambda: model(ids, attention_mask=mask).last_hidden_state
