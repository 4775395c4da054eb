"""Tiny versions of whatever architectures transformers and diffusers have here, with inputs.

Nothing is written for any one of them: sizes are shrunk and inputs are guessed by their usual
names. One that eager cannot run like that is passed over.
"""

import contextlib
import inspect
import itertools
import random
import warnings

import diffusers
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

WIDTH, MOST_WEIGHTS, MOST_ELEMENTS = 32, 4_000_000, 2_000_000
SIZES = {
    WIDTH: "hidden_size d_model n_embd embed_dim dim embedding_size joint_attention_dim text_dim "
    "cross_attention_dim caption_channels caption_projection_dim pooled_projection_dim "
    "text_embed_dim time_embed_dim projection_dim image_size base_dim",
    64: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner vocab_size "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size hidden_dim",
    16: "head_dim d_kv attention_head_dim cross_attention_head_dim kv_lora_rank q_lora_rank",
    8: "sample_size norm_num_groups",
    4: "num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers n_head n_heads "
    "num_decoder_layers num_attention_heads num_key_value_heads num_heads num_single_layers "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok num_cross_attention_heads",
    1: "pad_token_id bos_token_id eos_token_id decoder_start_token_id n_group topk_group",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}


def _shrunk(defaults):
    found = {k: SMALL[k] for k, v in defaults.items() if k in SMALL and type(v) is int}
    lists = {k: v for k, v in defaults.items() if isinstance(v, list | tuple)}
    found |= {k: v[-2:] for k, v in lists.items() if k.endswith("layer_types")}
    return found | {k: (4, 6, 6) for k, v in lists.items() if "axes_dim" in k and len(v) == 3}


def _from_transformers(name, dtype):
    kind = getattr(transformers, name)
    config = kind.config_class(**_shrunk(kind.config_class().to_dict()))
    ids, side = torch.randint(2, 60, (2, 8)), getattr(config, "image_size", WIDTH)
    given = {
        "input_ids": [ids],
        "pixel_values": [torch.randn(2, 3, WIDTH, WIDTH, dtype=dtype)] * (side == WIDTH),
        "input_values": [torch.randn(2, 1000, dtype=dtype)],
    }
    wanted = {kind.main_input_name: given[kind.main_input_name]}
    if config.is_encoder_decoder:
        wanted["decoder_input_ids"] = [ids[:, :5]]
    return lambda: kind(config), wanted


def _from_diffusers(name, dtype):
    kind = getattr(diffusers, name)
    defaults = {k: v.default for k, v in inspect.signature(kind.__init__).parameters.items()}
    n = defaults.get("in_channels") or 3
    shapes = (1, n, 8, 8), (1, n, 1, 16, 16), (1, 2, n, 8, 8), (1, 16, n), (1, n, 32, 32), (1, n, 8)
    states = [torch.randn(shape, dtype=dtype) for shape in shapes]
    text = [torch.randn(1, 6, WIDTH, dtype=dtype)]
    given = {
        **dict.fromkeys(("hidden_states", "sample"), states),
        **dict.fromkeys(("timestep", "guidance"), (torch.full((1,), 3, dtype=dtype),)),
        "encoder_hidden_states": text,
        "pooled_projections": [text[0][:, 0], None],
        "encoder_attention_mask": [torch.ones(1, 6, dtype=torch.bool), None],
        "img_ids": [torch.zeros(16, 3)],
        "txt_ids": [torch.zeros(6, 3)],
    }
    names = inspect.signature(kind.forward).parameters
    return lambda: kind(**_shrunk(defaults)), {k: v for k, v in given.items() if k in names}


def tensors_in(output):
    if isinstance(output, torch.Tensor):
        return [output]
    parts = output.values() if isinstance(output, dict) else output
    return (
        [x for each in parts for x in tensors_in(each)]
        if isinstance(output, dict | tuple | list)
        else []
    )


class _Budget(TorchDispatchMode):
    """Ends a call that would take the interpreter long."""

    left = MOST_ELEMENTS

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.left -= 500 + (0 if op.is_view else sum(x.numel() for x in tensors_in(result)))
        assert self.left > 0
        return result


def build(library, name, device, dtype):
    """The model, and a function that gives its outputs. None if no guess has worked."""
    torch.manual_seed(0)
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        make, guesses = (_from_diffusers if library is diffusers else _from_transformers)(
            name, dtype
        )
        with torch.device("meta"):
            if sum(each.numel() for each in make().parameters()) > MOST_WEIGHTS:
                return None
        model = torch.nn.Module.to(make(), device, dtype).eval()
        for values in itertools.product(*guesses.values()):
            run = _runner(model, dict(zip(guesses, values, strict=True)), device)
            with contextlib.suppress(Exception):
                with _Budget():
                    is_finite = run()[0].isfinite().all()
                return (model, run) if is_finite else None
    return None


def _runner(model, inputs, device):
    @torch.no_grad()
    def run():
        torch.manual_seed(1)
        given = {k: v.to(device, copy=True) for k, v in inputs.items() if v is not None}
        return tensors_in(model(**given))

    return run


def draw(library, place, places):
    """The names that compete for one of so many places, in a seeded order."""
    names = {each for each in MODEL_MAPPING_NAMES.values() if isinstance(each, str)}
    if library is diffusers:
        names = {n for n in dir(diffusers.models) if n.endswith("Model") or "Autoencoder" in n}
    return random.Random(0).sample(sorted(names), len(names))[place::places]
