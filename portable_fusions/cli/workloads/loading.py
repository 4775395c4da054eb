"""The model that ``compare`` runs: a preset with seeded weights, or a checkpoint."""

from __future__ import annotations

import contextlib
import copy
import importlib
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from portable_fusions.cli.common import UsageError
from portable_fusions.cli.workloads.families import FAMILIES, FLUX2, UNET
from portable_fusions.cli.workloads.presets import ALL_PRESETS, LANGUAGE_PRESETS, PRESETS
from portable_fusions.device import Device, is_out_of_memory
from portable_fusions.spec import first_line

_DENOISERS = "transformer", "unet", None  # their folders in a pipeline's repository, or a bare one
_KLEIN_NEEDS = 10 * 2**30  # bytes in a 16-bit dtype: 7.8 GB of weights, and the activations


def default_preset(where: Device, dtype: torch.dtype) -> str:
    fits = (where.free_memory() or 0) >= _KLEIN_NEEDS * dtype.itemsize // 2
    return "flux2-klein-4b" if fits else "flux2-tiny"


def _unknown(name: str, why: str = "unknown model") -> UsageError:
    valid = f"{', '.join(ALL_PRESETS)}, or the folder or hub id of a checkpoint"
    return UsageError(f"{why} {name!r}; valid models: {valid}")


def check_name(name: str) -> None:
    """Refuse what can be neither a preset, a folder nor a hub id, before anything slow starts."""
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    if name not in ALL_PRESETS and not is_hub_id and not os.path.isdir(name):
        raise _unknown(name)


def kind_of(name: str) -> str | None:
    """``language``, ``diffusion`` or ``other``. None for a checkpoint whose config is not found."""
    if name in ALL_PRESETS:
        return "language" if name in LANGUAGE_PRESETS else "diffusion"
    config = _transformers_config(name)
    if "model_type" in config:
        kind, has_a_decoder = _transformers_class(config), _has_head(config, "CAUSAL")
        endings = "ForCausalLM", "LMHeadModel", *["ForConditionalGeneration"] * has_a_decoder
        return "language" if kind.endswith(endings) else "other"
    kinds = [_diffusers_class(name, subfolder) for subfolder in _DENOISERS]
    if FAMILIES.keys() & kinds:
        return "diffusion"
    return "other" if any(kinds) or _is_pipeline(name) else None


def _has_head(config: dict[str, Any], kind: str) -> bool:
    names = imported(f"MODEL_FOR_{kind}_LM_MAPPING_NAMES", "transformers.models.auto.modeling_auto")
    return config["model_type"] in names and not config.get("is_encoder_decoder")


def _transformers_class(config: dict[str, Any]) -> str:
    """Where the config names none, a model that only generates gets its head, and no other does."""
    only_generates = _has_head(config, "CAUSAL") and not _has_head(config, "MASKED")
    [kind, *_] = config.get("architectures") or ["AutoModel" + "ForCausalLM" * only_generates]
    return str(kind)


def _transformers_config(name: str) -> dict[str, Any]:
    with contextlib.suppress(UsageError, OSError, TypeError, ValueError):
        return dict(imported("PretrainedConfig", "transformers").get_config_dict(name)[0])
    return {}


def _diffusers_class(
    name: str, subfolder: str | None, reader: str = FLUX2.class_name
) -> str | None:
    with contextlib.suppress(UsageError, OSError, TypeError, ValueError, LookupError):
        return str(imported(reader).load_config(name, subfolder=subfolder)["_class_name"])
    return None


def _is_pipeline(name: str) -> bool:
    return bool(_diffusers_class(name, None, "DiffusionPipeline"))


def load_as_named(name: str, dtype: torch.dtype) -> Any:
    """A model or a pipeline, of the class that its own config names."""
    options: dict[str, Any] = {"torch_dtype": dtype}
    if "model_type" in (config := _transformers_config(name)):
        package, kind, options = "transformers", _transformers_class(config), {"dtype": dtype}
    else:
        package, kind = "diffusers", _diffusers_class(name, None) or "DiffusionPipeline"
    if not hasattr(imported(kind, package), "from_pretrained"):
        raise _unknown(name, f"{kind} is no model in")
    return _pretrained(imported(kind, package), name, **options)


def _pretrained(kind: Any, name: str, **options: Any) -> Any:
    is_whole = kind.__name__ == "DiffusionPipeline"
    try:
        loaded = kind.from_pretrained(
            name, **options, **{} if is_whole else {"output_loading_info": True}
        )
    except Exception as error:  # each format of weights has errors of its own
        if is_out_of_memory(error):
            raise
        raise _unknown(name, f"{first_line(error)} Cannot load") from error
    if not is_whole and loaded[1]["missing_keys"]:
        raise _incomplete(name, sorted(loaded[1]["missing_keys"]))
    return loaded if is_whole else loaded[0]


def imported(name: str, package: str = "diffusers") -> Any:
    try:
        return getattr(importlib.import_module(package), name)
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"compare needs a {package} with {name} ({error}): install the 'models' extra"
        ) from error


def build(
    name: str, where: Device, dtype: torch.dtype, seed: int, blocks: int | None = None
) -> Any:
    """A preset or a checkpoint's denoiser, with at most this many blocks of each kind."""
    if name in PRESETS:
        kind = imported(PRESETS[name].family.class_name)
        model = _skeleton(lambda: kind(**PRESETS[name].config))
    else:
        model = _load(name, dtype)
    if blocks and FAMILIES[type(model).__name__] is UNET:
        raise UsageError(f"--blocks is for transformers, and {name!r} is a UNet")
    for stack in model.children() if blocks else ():
        if isinstance(stack, torch.nn.ModuleList):
            del stack[blocks:]
    if name in PRESETS:
        _fill(model, where, dtype, seed)
    elif missing := [key for key, weight in model.named_parameters() if weight.is_meta]:
        raise _incomplete(name, missing)
    return model.to(where.handle).eval()


def build_language_model(
    name: str,
    where: Device,
    dtype: torch.dtype,
    seed: int,
    blocks: int | None = None,
    **changes: Any,
) -> Any:
    """A checkpoint, or a preset with these changes, with at most this many layers."""
    configs, models = (imported(n, "transformers") for n in ("AutoConfig", "AutoModelForCausalLM"))
    if preset := LANGUAGE_PRESETS.get(name):
        config = configs.for_model(preset.model_type, **copy.deepcopy(preset.config) | changes)
        model = _skeleton(lambda: models.from_config(config, dtype=dtype))
    else:
        model = _pretrained(models, name, dtype=dtype, trust_remote_code=False)
    if blocks:
        _keep_layers(model, blocks)
    if preset:
        _fill(model, where, dtype, seed)
        model.tie_weights()
    return model.to(where.handle).eval()


def seeded(construct: Callable[[], Any], where: Device, dtype: torch.dtype, seed: int) -> Any:
    model = _skeleton(construct)
    _fill(model, where, dtype, seed)
    return model.to(where.handle).eval()


def add_lora(model: Any, rank: int, seed: int) -> None:
    """A seeded adapter from peft on each projection of each attention module."""
    projections = [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if type(module).__name__.endswith("Attention")
        for name, inner in module.named_modules()
        if isinstance(inner, torch.nn.Linear)
    ]
    model.add_adapter(imported("LoraConfig", "peft")(r=rank, target_modules=projections))
    generator = torch.Generator().manual_seed(seed)
    for path, weight in model.eval().requires_grad_(False).named_parameters():
        if ".lora_" in path:
            weight.copy_(torch.randn(weight.shape, generator=generator) / weight.shape[1] ** 0.5)


def _keep_layers(model: Any, count: int) -> None:
    config, layers = model.config.get_text_config(), getattr(model.get_decoder(), "layers", None)
    if layers is None:
        raise UsageError(f"--blocks cannot find the layers of a {type(model).__name__}")
    del layers[count:]
    config.num_hidden_layers = len(layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:count]


def _incomplete(name: str, missing: list[str]) -> UsageError:
    return UsageError(f"{name!r} lacks {len(missing)} weights, such as {missing[0]}")


def _skeleton(construct: Callable[[], Any]) -> Any:
    """The model with real buffers, such as position tables, but no memory for its weights."""

    def to_meta(module: torch.nn.Module, key: str, weight: torch.Tensor) -> Any:
        return torch.nn.Parameter(weight.to("meta"))

    with register_module_parameter_registration_hook(to_meta):
        return construct()


def _fill(model: Any, where: Device, dtype: torch.dtype, seed: int) -> None:
    generator = torch.Generator(where.handle).manual_seed(seed)
    in_fp32 = set(getattr(model, "_keep_in_fp32_modules", None) or ())  # as from_pretrained does
    for path, blank in list(model.named_parameters()):
        owner, _, key = path.rpartition(".")
        own_dtype = torch.float32 if in_fp32.intersection(path.split(".")) else dtype
        weight = torch.empty_like(blank, dtype=own_dtype, device=where.handle)
        if key == "bias":
            mean, std = 0.0, 0.02
        else:  # matrices keep the activations' scale; vectors are norm weights, which lie near one
            mean, std = (0.0, weight[0].numel() ** -0.5) if weight.ndim > 1 else (1.0, 0.1)
        weight.normal_(mean, std, generator=generator)
        setattr(model.get_submodule(owner), key, torch.nn.Parameter(weight, requires_grad=False))


def _load(name: str, dtype: torch.dtype) -> Any:
    errors = []
    for subfolder in _DENOISERS:
        try:
            config = imported(FLUX2.class_name).load_config(name, subfolder=subfolder)
            kind = config.get("_class_name") if isinstance(config, dict) else None
            if kind not in FAMILIES:
                raise _unknown(name, "no denoiser of a known family in")
            return imported(kind).from_pretrained(name, subfolder=subfolder, torch_dtype=dtype)
        except (OSError, TypeError, ValueError) as error:
            errors.append(first_line(error))
    raise _unknown(name, f"{' '.join(dict.fromkeys(errors))} Cannot load")
