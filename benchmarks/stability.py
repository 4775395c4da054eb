"""Prints, as JSON, how memory holds over calls of varying shape, and how time grows with tokens.

Needs an NVIDIA or AMD GPU with 48 GiB, and the `models` extra.
"""

import functools
import gc
import json
import random
from collections.abc import Callable
from typing import Any

import psutil
import torch

import portable_fusions as pf
from portable_fusions.cli import common
from portable_fusions.cli.workloads import loading, timing
from portable_fusions.cli.workloads.cases import CASES, Case
from portable_fusions.cli.workloads.workload import Job, Workload
from portable_fusions.runtime.handwritten import LINEAR_QKV

CALLS, TOKENS, WIDTH = 1000, 4608, 3072
WHERE = common.choose_device(None)
FUNCTIONS = {case: case.as_users_call_it() for case in CASES}
shapes = random.Random(0)


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=WHERE.handle)


def in_use() -> dict[str, int]:
    gc.collect()
    WHERE.synchronize()
    host = psutil.Process().memory_info().rss
    return {"host_bytes": host, "device_bytes": torch.cuda.memory_allocated(WHERE.handle)}


def growth(name: str, call: Callable[[], Any]) -> dict[str, Any]:
    """Over each of two runs of calls. The first verifies kernels and fills the bounded caches."""
    marks, fused = [in_use()], pf.report().to_dict()["fused"]
    for _ in range(2):
        for _ in range(CALLS):
            call()
        marks.append(in_use())
    first, later = ({key: b[key] - a[key] for key in a} for a, b in (marks[:2], marks[1:]))
    fused = pf.report().to_dict()["fused"] - fused
    return {"workload": name, "fused": fused, "first": first, "later": later}


def run(case: Case, *tensors: torch.Tensor) -> Any:
    """Q, K and V are left to the BLAS wherever one launch is no faster. All else must be fused."""
    with pf.mode("auto", strict=case.fused is not LINEAR_QKV):
        return FUNCTIONS[case](*tensors)


def any_op() -> None:
    case = shapes.choice(CASES)
    tokens = shapes.randint(1, 16 if case.weights else TOKENS)
    run(case, *example(case, tokens, 1024))


def example(case: Case, tokens: int, width: int) -> tuple[torch.Tensor, ...]:
    if case.weights:
        return case.product(randn, tokens, width, width)
    return case.example(randn, tokens, width)


def any_image(work: Workload, model: Any) -> None:
    tokens, text = shapes.randint(2, len(work.noise[0])), shapes.randint(2, work.text_tokens)
    given = work.conditions
    model(
        work.noise[:, :tokens],
        encoder_hidden_states=given["encoder_hidden_states"][:, :text],
        img_ids=given["img_ids"][:tokens],
        txt_ids=given["txt_ids"][:text],
        timestep=randn(1),
    )


def any_prompt(model: Any) -> None:
    shape = shapes.randint(1, 4), shapes.randint(1, 300)
    model(torch.randint(100, shape, device=WHERE.handle), use_cache=False)


def scaling(case: Case) -> dict[str, Any]:
    """A product takes at most 16 rows, so it goes from one row to ten."""
    counts = (1, 10) if case.weights else (TOKENS, 10 * TOKENS)
    timers = {}
    for tokens, sets in zip(counts, (8, 8 if case.weights else 2), strict=True):
        examples = [example(case, tokens, WIDTH) for _ in range(sets)]
        call = functools.partial(run, case)
        for _ in range(2):  # a traced function runs its own code the first time
            call(*examples[0])
        timers[str(tokens)] = timing.device_timer(WHERE, call, examples)
    usual, tenfold = timing.medians(timers, rounds=7).values()
    return {"op": case.name, "tokens": counts, "us": [usual, tenfold], "ratio": tenfold / usual}


def main() -> dict[str, Any]:
    work = Workload(Job("flux2-klein-4b", str(WHERE), "bfloat16", seed=0, blocks=1, size=512))
    decoder = loading.build_language_model("qwen3-0.6b", WHERE, torch.bfloat16, 0, blocks=2)
    # cuDNN keeps a plan for each shape, patched or not.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.no_grad(), pf.mode("auto", strict=True):
        memory = [
            growth("ops", any_op),
            growth("flux2-klein-4b", functools.partial(any_image, work, work.contender("patched"))),
            growth("qwen3-0.6b", functools.partial(any_prompt, pf.patch(decoder))),
        ]
        times = [scaling(case) for case in CASES]
    is_flat = all(max(each["later"].values()) < 2**22 for each in memory)
    return {
        "status": "passed" if is_flat and all(each["ratio"] <= 11 for each in times) else "failed",
        "versions": common.versions(),
        "device": common.describe_device(WHERE),
        "calls": CALLS,
        "memory": memory,
        "scaling": times,
    }


if __name__ == "__main__":
    print(json.dumps(main(), indent=2))
