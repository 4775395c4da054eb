"""Small programs that run unpatched and then patched, through public names alone."""

import functools

import torch
import torch.nn.functional as F
import transformers

import portable_fusions as pf
from tests.support.checks import assert_identical, counts


def glu(x):
    """A chain that is fused, so that a test can tell a trace from the original code."""
    return F.silu(x) * x


def blocks(forward, **attributes):
    """A model of one block with this ``forward``."""
    block = type("Block", (torch.nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(block, name, value)
    return Model(block)


class Model(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *args, **kwargs):
        return self.block(*args, **kwargs)


def llama(device, layers=1):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 32}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config).to(device, torch.bfloat16).eval()


class Decoding:
    """Call it for the logits of one more step."""

    def __init__(self, model):
        self.model, self._token = model, torch.ones(1, 1, dtype=torch.long, device=model.device)
        with torch.no_grad():
            self.cache = model(self._token.repeat(1, 2)).past_key_values

    @torch.no_grad()
    def __call__(self):
        return self.model(self._token, past_key_values=self.cache).logits


def compiled(model, **options):
    """Under the compile backend, found as its entry point would find it."""
    from portable_fusions.capture.backend import compile_graph

    torch.compiler.reset()
    return torch.compile(model, backend=compile_graph, **options)


def with_graphs(model):
    return pf.patch(model, graphs=True)


def assert_alike(program, patch=pf.patch):
    """``program(patch)`` returns the same as it does unpatched. Returns what it ran, as text."""
    run = torch.no_grad()(functools.partial(_seeded, program))
    expected, before = run(lambda model: model), counts()
    _assert_equal(run(patch), expected)
    return "\n".join(f"{op}: {kernel or 'eager'}: {why}" for op, kernel, why in counts() - before)


def _seeded(program, patch):
    torch.manual_seed(0)
    return program(patch)


def _assert_equal(actual, expected):
    if isinstance(expected, torch.Tensor):
        assert_identical(actual, expected)
    elif isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            _assert_equal(*pair)
    else:
        assert actual == expected


FUSED = "verified identical"
REPLAYED = "graph_replay"
