"""A server's load: mixed requests from four threads, and another adapter for each burst."""

import functools
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer

from portable_fusions.cli.workloads import generation
from tests.support.checks import assert_identical, counts
from tests.support.twins import REPLAYED

BURSTS, ADAPTERS = 4, ("first", "second")


def serve(model, seed, recorded=None):
    """The tokens and the logits. With ``recorded`` tokens, it is made to choose those."""
    draw = random.Random(seed)
    prompt = generation.prompts(model, draw.randint(1, 2), draw.randint(2, 9), seed)
    options = {"do_sample": seed % 2 == 0}
    if recorded is not None:
        options = {"prefix_allowed_tokens_fn": lambda row, ids: [int(recorded[row, len(ids)])]}
    options |= {"max_new_tokens": 3, "eos_token_id": None, "pad_token_id": 0}
    made = model.generate(**prompt, **options, output_logits=True, return_dict_in_generate=True)
    return made.sequences.cpu(), torch.stack(made.logits).cpu()


def add_adapters(model):
    for name in ADAPTERS:
        config = LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
        inject_adapter_in_model(config, model, name).eval()


def choose(name, model):
    for each in model.modules():
        if isinstance(each, LoraLayer):
            each.set_adapter(name)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_each_gets_eagers_logits_and_memory_stays_flat(build, device):
    twins, held = build(), []
    twins.change(add_adapters)
    requests = 24 if device.type == "cpu" else 1000
    with ThreadPoolExecutor(4) as threads:
        for burst in range(BURSTS):
            twins.change(functools.partial(choose, ADAPTERS[burst % 2]))
            seeds = range(burst, requests, BURSTS)
            answers = [*threads.map(functools.partial(serve, twins.model), seeds)]
            for seed, (tokens, logits) in zip(seeds, answers, strict=True):
                assert_identical(logits, serve(twins.eager, seed, tokens)[1])
            gc.collect()
            if device.type != "cpu":
                held.append(torch.get_device_module(device).memory_allocated())
    steps = (n for (_, kernel, _), n in counts(twins.model).items() if kernel == REPLAYED)
    assert sum(steps) >= requests
    assert not held or held[-1] <= held[1] + 2**20
