"""Reads each vendor's machine code."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import triton

from ci.native.building import VENDORS

# For each property, the instructions that show it, and how many values each stands for in one
# thread. Intel's code is written for a whole sub-group, so its values are those of all lanes.
_PATTERNS: dict[str, dict[str, Mapping[str, int]]] = {
    "cuda": {
        "wide loads": {r"\bLDG(STS)?\.E\S*\.(64|128)\b": 1},
        "narrow loads": {r"\bLDG\.E\S*\.U16\b": 1},
        "FMAs": {r"\bFFMA2?\b": 1},
        "reciprocals": {r"\bMUFU\.RCP\b": 1},
        "roundings": {
            r"\bF2FP\.\S*PACK_AB \w+, (?!RZ)": 2,
            r"\bF2FP\.\S*PACK_AB \w+, RZ|\bF2F\.B?F16\.F32": 1,
            r"\bH(ADD|MUL|FMA)2(?!\.F32)\S* \w+, (?!-?RZ, RZ)": 2,
        },
    },
    "rocm": {
        "wide loads": {r"(global|buffer)_load_(dwordx[234]|b64|b96|b128)\b": 1},
        "narrow loads": {r"(global|buffer)_load_(ushort|short_d16|u16|d16)": 1},
        "FMAs": {r"\bv_(dual_)?fma(c|mk|ak)?_f32": 1, r"\bv_pk_fma_f32": 2},
        "reciprocals": {r"\bv_(s_)?rcp_f32": 1},
        "roundings": {
            r"\bv_(cvt_pk_b?f16_f32|pk_(add|mul|fma)_f16)": 2,
            r"\b[vs]_(cvt_f16_f32|fma_mix(lo|hi)_f16|(add|sub|mul)_f16)": 1,
            r"\bv_cmp_[ou]_f32": 1,  # the test for NaN, where bf16 is rounded in software
        },
    },
    "xpu": {
        "wide loads": {r"\bload\.ugm\.d32x[234]\.": 32},
        "narrow loads": {r"\bload\.ugm\.d16u32\.": 32},
        "reciprocals": {r"\bmath\.inv ": 32},
        "casts to bf16": {r"\bmov \(16\|\S+ +r\S+:bf +\S+:f\b": 16},
        "roundings": {
            r"\b(mov|add|mul) \(16\|\S+ +r\S+:hf +\S+:f\b": 16,
            r"\badd3? \(32\|.* 32767:": 32,  # bf16's integer rounding
            r"\badd3? \(16\|.* 32767:": 16,
            # One value that all lanes share.
            r"\badd3? \(1\|.* 32767:|\b(mov|add|mul) \(1\|\S+ +r\S+:hf +\S+:f\b": 32,
        },
    },
}


class Code(NamedTuple):
    vendor: str
    text: str
    spilled: int
    lanes: int  # that the counts are divided by

    def count(self, what: str) -> float:
        patterns = _PATTERNS[self.vendor][what].items()
        total = sum(values * len(re.findall(pattern, self.text)) for pattern, values in patterns)
        return total / self.lanes


def read(compiled: Any, target: str) -> Code:
    vendor = VENDORS[target]
    with tempfile.TemporaryDirectory() as folder:
        reader = {"cuda": _nvidia, "rocm": _amd, "xpu": _intel}[vendor]
        text, spilled = reader(compiled.asm, target, Path(folder))
    assert text.count("\n") > 20, f"this disassembler cannot read {target}"
    return Code(vendor, text, spilled, compiled.metadata.threads_per_warp if vendor == "xpu" else 1)


def _run(*command: Any, folder: Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _total(pattern: str, text: str) -> int:
    return sum(map(int, re.findall(pattern, text)))


def _nvidia(forms: Mapping[str, Any], target: str, folder: Path) -> tuple[str, int]:
    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
    (folder / "k.cubin").write_bytes(forms["cubin"])
    usage = _run(tools / "cuobjdump", "-res-usage", "k.cubin", folder=folder)
    return _run(tools / "nvdisasm", "-c", "k.cubin", folder=folder), _total(r"STACK:(\d+)", usage)


def _amd(forms: Mapping[str, Any], target: str, folder: Path) -> tuple[str, int]:
    return forms["amdgcn"], _total(r"\.vgpr_spill_count: +(\d+)", forms["amdgcn"])


def _intel(forms: Mapping[str, Any], target: str, folder: Path) -> tuple[str, int]:
    if "OCLOC" not in os.environ:
        pytest.skip("compiled to SPIR-V only: set OCLOC to Intel's offline compiler")
    ocloc, device = os.environ["OCLOC"], ("-device", target)
    (folder / "k.spv").write_bytes(forms["spv"])
    _run(ocloc, "compile", "-spirv_input", "-file", "k.spv", *device, "-o", "k.bin", folder=folder)
    _run(ocloc, "disasm", "-file", "k.bin", *device, "-dump", "out", folder=folder)
    text = "".join(path.read_text() for path in (folder / "out").glob(".text.*.asm"))
    return text, _total(r"spill_size: +(\d+)", (folder / "out" / ".ze_info").read_text())
