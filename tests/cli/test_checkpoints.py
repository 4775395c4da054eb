"""``compare`` on checkpoints that are neither a known denoiser nor a language model."""

import diffusers
import pytest
import transformers

from tests.support.checks import thorough

pytestmark = pytest.mark.usefixtures("unprobed")

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {**SIZES, "vocab_size": 64, "max_position_embeddings": 16}
VISION = {**SIZES, "image_size": 16, "patch_size": 8}
SPEECH = {
    **{
        f"{side}_{size}": 2
        for side in ("encoder", "decoder")
        for size in ("layers", "attention_heads")
    },
    **{f"{each}_token_id": 1 for each in ("pad", "bos", "eos", "decoder_start")},
    **{
        "d_model": 32,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
        "max_source_positions": 8,
        "vocab_size": 64,
    },
}
BLOCKS = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}


def unet():
    return diffusers.UNet2DModel(8, **BLOCKS, block_out_channels=[32], layers_per_block=1)


MODELS = {
    "BertModel": lambda: transformers.BertModel(transformers.BertConfig(**TEXT)),
    "ViTModel": lambda: transformers.ViTModel(transformers.ViTConfig(**VISION)),
    "CLIPModel": lambda: transformers.CLIPModel(
        transformers.CLIPConfig(text_config=TEXT, vision_config=VISION)
    ),
    "WhisperForConditionalGeneration": lambda: transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**SPEECH)
    ),
    "AutoencoderKL": lambda: diffusers.AutoencoderKL(block_out_channels=[32], sample_size=8),
    "UNet2DModel": unet,
    "DDIMPipeline": lambda: diffusers.DDIMPipeline(unet(), diffusers.DDIMScheduler()),
}


@pytest.mark.parametrize("kind", ["BertModel", *thorough(*[*MODELS][1:])])
def test_it_is_loaded_as_its_config_says(kind, run, tmp_path):
    MODELS[kind]().save_pretrained(tmp_path)
    short, dtype = ("fp32", "float32") if "Pipeline" in kind else ("bf16", "bfloat16")  # for NumPy
    document = run("compare", str(tmp_path), "--strict", f"--dtype={short}", "--json")
    assert (document["class"], document["kind"], document["dtype"]) == (kind, "other", dtype)
    assert document["identical"]
    assert document["speedup"] > 0
    assert ("Whisper" in kind) == ({"input_features", "decoder_input_ids"} == {*document["inputs"]})


def test_a_model_that_needs_other_inputs_is_left_to_the_function(run, tmp_path):
    diffusers.PriorTransformer(2, 4, 1, 8, 4).save_pretrained(tmp_path)
    error = run("compare", str(tmp_path), "--json", status=2)
    assert error["status"] == "error"
    assert "cannot make inputs for a PriorTransformer" in error["error"]
    assert "pf.compare" in error["error"]
    assert "is for language models" in run("compare", str(tmp_path), "--static", status=2)


@pytest.mark.parametrize("name", ["a checkpoint", "llama-tiny"])
def test_strict_fails_where_nothing_was_fused_and_no_ratio_is_shown(name, run, tmp_path):
    MODELS["BertModel"]().save_pretrained(tmp_path)
    model = (
        ("llama-tiny", "--batches=1", "--rounds=1") if name == "llama-tiny" else (str(tmp_path),)
    )
    assert run("compare", *model, "--mode=off", "--json")["speedup"] is None
    output = run("compare", *model, "--mode=off", "--strict", status=1)
    assert "FAILED, by --strict" in output
    assert "x eager" not in output
    assert ": prefill" not in output


@pytest.mark.thorough
def test_an_encoder_whose_config_names_no_class_gets_no_head(run, tmp_path):
    model = MODELS["BertModel"]()
    model.save_pretrained(tmp_path)
    model.config.architectures = None
    model.config.save_pretrained(tmp_path)
    assert run("compare", str(tmp_path), "--json")["class"] == "BertModel"
