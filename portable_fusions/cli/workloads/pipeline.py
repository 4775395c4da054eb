"""``compare --prompt``: a whole pipeline, eager and patched, from the prompt to a PNG."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import io
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

from portable_fusions import patch, report
from portable_fusions.cli.common import DTYPES_BY_NAME, UsageError
from portable_fusions.cli.workloads import assembling, loading, race, timing
from portable_fusions.cli.workloads.presets import PRESETS
from portable_fusions.cli.workloads.workload import Job, Workload
from portable_fusions.device import Device
from portable_fusions.regions.finding import components_of
from portable_fusions.spec import first_line

DEFAULT_PROMPT = "a lighthouse at dusk"


def check(name: str, prompt: str | None, folder: str | None) -> None:
    """Refuse, before anything slow starts, what can give no image or take none."""
    if name in PRESETS and name not in assembling.BY_PRESET:
        known = ", ".join(assembling.BY_PRESET)
        raise UsageError(f"{name!r} has no pipeline: use {known} or a checkpoint")
    try:
        (prompt or "").encode()
    except UnicodeError:
        raise UsageError("--prompt is not valid UTF-8") from None
    if folder is not None:
        _save({}, folder)


def run(job: Job, work: Workload, patched: Any, steps: int, arguments: Any) -> dict[str, Any]:
    """``patched`` is the patched twin of the workload's model."""
    prompt = DEFAULT_PROMPT if arguments.prompt is None else arguments.prompt
    eager, options = assembling.BY_PRESET.get(job.model, _loaded)(job, work)
    eager.to(work.device.handle).set_progress_bar_config(disable=True)
    options.update(prompt=prompt, height=work.size, width=work.size, num_inference_steps=steps)
    pipelines = {"eager": eager, "patched": copy.copy(eager)}
    for name, module in components_of(eager).items():
        setattr(pipelines["patched"], name, patched if module is work.model else race.twin(module))
    before = report(patch(pipelines["patched"], graphs=job.graphs)).to_dict()["fused"]

    def attempt(label: str, is_first: bool = False) -> Any:
        return pipelines[label](**options, generator=torch.Generator().manual_seed(job.seed)).images

    # A convolution is checked when its shape comes again, and a new trace's first run is eager's.
    warm_ups = ["patched"] * (2 + 2 * job.graphs)
    runs = race.run(work.device, [*pipelines], arguments.rounds, "drawing", attempt, _png, warm_ups)
    first = runs["eager"][0].result
    images = {
        label: next((run.result for run in each if run.result != first), first)
        for label, each in runs.items()
    }
    files = {} if arguments.save_images is None else _save(images, arguments.save_images)
    results: dict[str, Any] = {
        label: {
            "sha256": hashlib.sha256(images[label]).hexdigest(),
            "file": files.get(label),
            "call_ms": statistics.median(run.seconds for run in each[1:]) * 1e3,
            "component_ms": _by_component(pipelines[label], work.device, attempt, label),
            "first_call_s": each[0].seconds,
            **race.peaks(each),
        }
        for label, each in runs.items()
    }
    return {
        "prompt": prompt,
        "identical": images["eager"] == images["patched"] == first,
        "fused": report(pipelines["patched"]).to_dict()["fused"] - before,
        "speedup": results["eager"]["call_ms"] / results["patched"]["call_ms"],
        **results,
    }


def _png(images: Any) -> bytes:
    file = io.BytesIO()
    images[0].save(file, "PNG")
    return file.getvalue()


def _by_component(pipeline: Any, where: Device, attempt: Any, label: str) -> dict[str, float]:
    """From a call of its own, since waiting for each component slows the whole."""
    spent: dict[str, float] = {}

    def timed(name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        seconds, result = timing.wall_seconds(where, lambda: method(*args, **kwargs))
        spent[name] = spent.get(name, 0.0) + seconds * 1e3
        return result

    with contextlib.ExitStack() as patches:
        for name, module in components_of(pipeline).items():
            entry = "decode" if hasattr(module, "decode") else "forward"
            method = getattr(module, entry)
            patches.callback(setattr, module, entry, method)
            setattr(module, entry, functools.partial(timed, name, method))
        attempt(label)
    return spent


def _save(images: dict[str, bytes], folder: str) -> dict[str, str]:
    """Write both images or neither. With none, only find out whether they could be written."""
    files = {label: Path(folder, f"{label}.png") for label in ("eager", "patched")}
    missing = [path for path in files["eager"].parents if not os.path.lexists(path)]
    try:
        os.makedirs(folder, exist_ok=True)
        if any(file.is_dir() for file in files.values()):
            raise IsADirectoryError(0, "a folder there has an image's name")
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            for label, data in images.items():
                Path(staging, label).write_bytes(data)
            for label in images:
                os.replace(Path(staging, label), files[label])
    except OSError as error:
        raise UsageError(f"cannot save images in {folder!r}: {error.strerror}") from error
    finally:
        for path in missing:
            with contextlib.suppress(OSError):  # it holds the images, or was never made
                path.rmdir()
    return {label: str(files[label]) for label in images}


def _loaded(job: Job, work: Workload) -> assembling.Assembled:
    given = {work.family.component: work.model, "torch_dtype": DTYPES_BY_NAME[job.dtype]}
    try:
        return loading.imported("DiffusionPipeline").from_pretrained(job.model, **given), {}
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"{job.model!r} holds no whole pipeline: {first_line(error)}") from error
