"""What the commands share: arguments, devices, a description of the machine, and sample data."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from portable_fusions import __version__, backends
from portable_fusions.backends import ipex
from portable_fusions.device import Device, is_out_of_memory
from portable_fusions.spec import DTYPES, dtype_name
from portable_fusions.verify import search

DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in DTYPES}


class UsageError(Exception):
    """The command cannot run as asked. The message is shown as one line."""


def whole_number(least: int, step: int = 1, bits: int = 31) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**bits or int(text) % step:
            kind = "a whole number" if step == 1 else f"a multiple of {step}"
            raise argparse.ArgumentTypeError(
                f"expected {kind} from {least} up, below 2**{bits}, not {text!r}"
            )
        return int(text)

    return parse


def add_dtype(parser: argparse.ArgumentParser, of: str) -> None:
    short = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
    parser.add_argument(
        "--dtype",
        type=lambda name: short.get(name, name),
        choices=DTYPES_BY_NAME,
        default="bfloat16",
        help=f"{of}; or {', '.join(short)} (bfloat16)",
    )


@contextlib.contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Turn running out of memory into bad usage."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error) or "overflow" in str(error):
            raise UsageError(advice) from None
        raise


def choose_device(name: str | None) -> Device:
    """The named device or, with no name, the first GPU if there is one."""
    devices = backends.available()
    for candidate in devices:
        if name in (None, str(candidate), candidate.handle.type):
            return candidate
    raise UsageError(f"unknown device {name!r}; valid devices: {', '.join(map(str, devices))}")


def describe_device(where: Device) -> dict[str, Any]:
    refusal = backends.refusal(where)
    return {
        "device": str(where),
        "vendor": where.vendor,
        "name": where.name,
        "architecture": where.architecture,
        "registry": None if refusal else backends.for_device(where).name,
        "no_kernels_because": refusal,
    }


def orders_found(where: Device) -> list[str]:
    """Each as Python, for a registry's ``seen``."""
    return [*map(repr, search.found(where))]


def versions() -> dict[str, str | None]:
    """Versions of all that can change eager's bits or ours; None for what is absent."""
    backends.triton_problem()  # imports Triton, whose distribution has a name for each vendor
    return {
        "portable_fusions": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "xpu": getattr(torch.version, "xpu", None),
        "triton": getattr(sys.modules.get("triton"), "__version__", None),
        "diffusers": _installed("diffusers"),
        "transformers": _installed("transformers"),
        "liger_kernel": _installed("liger-kernel"),
        "ipex": _installed(ipex.MODULE),
    }


def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def sampler(where: Device, dtype: torch.dtype, seed: int = 0) -> Callable[..., torch.Tensor]:
    """A function from sizes to seeded normal values, the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator).to(where.handle, dtype)
