"""A seeded denoise, and the contenders that run it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from portable_fusions import patch
from portable_fusions.cli.common import DTYPES_BY_NAME, UsageError, choose_device, sampler
from portable_fusions.cli.workloads import families, loading, race
from portable_fusions.cli.workloads.presets import PRESETS
from portable_fusions.regions.finding import Structure


@dataclass(frozen=True)
class Job:
    """A workload in plain values, fit to hand to another process. None takes the default."""

    model: str
    device: str
    dtype: str
    seed: int
    blocks: int | None = None
    size: int | None = None
    frames: int | None = None
    lora: int | None = None
    graphs: bool = False


class Workload:
    """The prompt embedding is seeded noise too, and the steps are Euler's, evenly spaced."""

    def __init__(self, job: Job) -> None:
        self.device, dtype = choose_device(job.device), DTYPES_BY_NAME[job.dtype]
        self.model = loading.build(job.model, self.device, dtype, job.seed, job.blocks)
        if job.lora:
            loading.add_lora(self.model, job.lora, job.seed)
        self.family = family = families.FAMILIES[type(self.model).__name__]
        if job.frames and not family.frames:
            raise UsageError(f"--frames is for video models, and {job.model!r} makes images")
        tiny = job.model in PRESETS and PRESETS[job.model].tiny
        usual = family.size or self.model.config.sample_size * families.PIXELS_PER_LATENT
        self.size = job.size or (64 if tiny else usual)
        self.frames = family.frames and (job.frames or (5 if tiny else family.frames))
        self.text_tokens = 8 if tiny else family.text_tokens
        shape = families.Shape(
            side=self.size // families.PIXELS_PER_TOKEN,
            frames=((self.frames or 1) - 1) // families.FRAMES_PER_LATENT + 1,
            text_tokens=self.text_tokens,
        )
        sample = sampler(self.device, dtype, job.seed)
        self.noise, self.conditions = family.inputs(self.model.config, sample, shape)
        self._graphs, self._last_time = job.graphs, family.last_time

    def contender(self, label: str) -> Any:
        """The model itself for ``eager``. The others are twins that share every weight with it."""
        if label == "eager":
            return self.model
        twin = race.twin(self.model)
        if label == "patched":
            return patch(twin, graphs=self._graphs)
        structure = Structure(twin)
        for block in structure.blocks.intersection(
            structure.regions()
        ):  # SD3 has no compile_repeated_blocks
            block.compile(fullgraph=True)
        return twin

    @torch.no_grad()
    def denoise(self, contender: Any, steps: int) -> torch.Tensor:
        latents = self.noise
        for time in torch.linspace(self._last_time, 0, steps + 1)[:-1, None].to(latents):
            velocity = contender(latents, timestep=time, return_dict=False, **self.conditions)[0]
            if velocity.shape != latents.shape:
                raise UsageError("compare runs models that take noise and text alone, and no image")
            latents = latents - velocity / steps
        return latents
