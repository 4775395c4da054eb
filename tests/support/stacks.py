"""Pairs of equal models, of which one gets patched, to be taken through the same changes."""

import contextlib
from collections import Counter

import torch

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.cli.workloads import loading
from portable_fusions.cli.workloads.workload import Job, Workload
from tests.support.checks import assert_identical, counts


class Pair:
    """``all_sites`` is how many kernels its blocks launch when nothing is given up."""

    def patch(self):
        pf.patch(self.model)

    def change(self, change):
        for each in (self.model, self.eager):
            torch.manual_seed(0)
            change(each)

    def check(self, run=None):
        """Hold the model to eager. Returns the output, and notes what ran."""
        run, before = run or torch.no_grad()(self.run), counts(self.model)
        output, expected = run(self.model), run(self.eager)
        assert_identical(output, expected)
        self.fused, self.reasons = Counter(), []
        for (op, kernel, reason), count in (counts(self.model) - before).items():
            if kernel:
                self.fused[op] += count
            else:
                self.reasons.append(reason)
        return output

    def check_all_fused(self):
        self.check()  # where a block is traced, its first call runs its own code
        output = self.check()
        assert self.reasons == []
        assert self.fused.total() >= self.all_sites
        return output

    def check_fused_around(self, cause):
        """Returns the kernels that ran."""
        self.check(), self.check()
        report = pf.report(self.model).to_dict()
        assert cause in " ".join(note for block in report["blocks"] for note in block["notes"])
        return self.fused


class Denoiser(Pair):
    all_sites = 10 + 5

    def __init__(self, device, name="flux2-tiny", blocks=1):
        job = Job(name, str(device), "bfloat16", seed=0, blocks=blocks, size=32)
        self.device, self.work = device, Workload(job)
        self.model, self.eager = self.work.model, Workload(job).model

    def run(self, model, time=1.0):
        work, is_cached = self.work, getattr(model, "is_cache_enabled", False)
        timestep = work.noise.new_full((1,), time)
        with model.cache_context("cond") if is_cached else contextlib.nullcontext():
            return model(work.noise, timestep=timestep, **work.conditions).sample


class Decoder(Pair):
    all_sites = 4

    def __init__(self, device, name="llama-tiny", blocks=1):
        self.device = device
        self.model, self.eager = (
            loading.build_language_model(name, devices.of(device), torch.bfloat16, 0, blocks)
            for _ in range(2)
        )

    def run(self, model):
        return model(torch.arange(3, device=self.device)[None], use_cache=False).logits
