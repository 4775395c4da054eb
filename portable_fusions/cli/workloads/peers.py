"""Other implementations of each op, for ``bench`` to time."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch

from portable_fusions import compat
from portable_fusions.cli.workloads.cases import Case
from portable_fusions.spec import Tensors, first_line

Function = Callable[..., Any]


def find(case: Case, tensors: Tensors) -> tuple[dict[str, Function], dict[str, str]]:
    """The peers that can run this call, as functions of its tensors, and why the others cannot."""
    found, absent = {}, {}
    for label, build in (("inductor", _inductor), ("liger", _liger)):
        try:
            if function := build(case):
                function(*tensors)
                found[label] = function
        except Exception as error:  # a peer's failure is a line in the table, whatever it is
            absent[label] = f"{type(error).__name__}: {first_line(error)}"
    return found, absent


def _inductor(case: Case) -> Function:
    function, numbers = case.fused.function, case.numbers

    def expression(*tensors: torch.Tensor) -> Any:
        return function(*tensors, *numbers)

    return torch.compile(
        compat.with_own_traces(expression, case.name), fullgraph=True, dynamic=False
    )


def _liger(case: Case) -> Function | None:
    """Liger-Kernel's function for the same mathematics, if it has one."""

    def swiglu(gate: torch.Tensor, up: torch.Tensor) -> Any:
        return _liger_module("swiglu").LigerSiLUMulFunction.apply(gate, up)

    def rms_norm(casting: str) -> Function:
        norm = _liger_module("rms_norm").LigerRMSNormFunction
        return lambda x, weight: norm.apply(x, weight, *case.numbers, 0.0, casting, False)

    match case.name:
        case "swiglu":
            return swiglu
        case "packed_swiglu":
            return lambda x: swiglu(*x.chunk(2, dim=-1))
        case "rms_norm":
            return rms_norm("gemma")  # its name for one rounding, after the weight
        case "cast_rms_norm" | "llama_rms_norm":
            return rms_norm("llama")
    return None


def _liger_module(name: str) -> Any:
    return importlib.import_module(f"liger_kernel.ops.{name}")
