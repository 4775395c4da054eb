"""A language model that is patched with graphs, beside its eager twin."""

import inspect

import torch
import transformers

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.cli.workloads import generation, loading
from portable_fusions.replay.decoder import NAME
from tests.support.checks import assert_identical, counts

CAPTURED, REPLAYED = "graph_capture", "graph_replay"
_KEYWORDS = inspect.signature(transformers.LlamaModel.forward).parameters
CACHE = "cache" if "cache" in _KEYWORDS else "past_key_values"


class Twins:
    """Two equal models, of which one is patched with graphs."""

    def __init__(self, device, name="llama-tiny", blocks=1):
        self.device = device
        self.model, self.eager = (
            loading.build_language_model(name, devices.of(device), torch.bfloat16, 0, blocks)
            for _ in range(2)
        )
        pf.patch(self.model, graphs=True)

    def change(self, change):
        for each in (self.model, self.eager):
            torch.manual_seed(0)
            change(each)

    def decode(self, model, steps=3, batch=1, seed=0, **options):
        """A hand-written loop. It keeps every output to the end, as a user may."""
        generator = torch.Generator().manual_seed(seed)
        tokens = torch.randint(64, (batch, 2 + steps), generator=generator).to(self.device)
        with torch.no_grad():
            made = [model.model(tokens[:, :2], use_cache=True)]
            [(name, cache)] = [each for each in made[0].items() if hasattr(each[1], "layers")]
            for token in tokens[:, 2:].split(1, dim=1):
                made.append(model.model(token, **{name: cache}, **options))
        kept = [each.last_hidden_state for each in made]
        kept += [state for each in made for state in each.hidden_states or ()]
        return kept + [t for layer in cache.layers for t in (layer.keys, layer.values)]

    def generate(self, model, batch=2, length=4, count=4, seed=0, **options):
        torch.manual_seed(seed)
        made = model.generate(
            **generation.prompts(model, batch, length, seed),
            **{"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0, **options},
            output_logits=True,
            return_dict_in_generate=True,
        )
        return [made.sequences, *made.logits]

    def check(self, run=None, **options):
        """Hold the model to eager. Returns how many steps ran in each way, or for each reason."""
        run, before = run or self.decode, counts(self.model)
        for pair in zip(run(self.model, **options), run(self.eager, **options), strict=True):
            assert_identical(*pair)
        made = counts(self.model) - before
        return {kernel or why: count for (op, kernel, why), count in made.items() if op == NAME}

    def check_uncaptured(self, because, **options):
        [(reason, _)] = self.check(**options).items()
        assert because in reason
