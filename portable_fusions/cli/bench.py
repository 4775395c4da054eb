"""Time each op beside eager, Inductor, Liger-Kernel if installed, and a copy of the same bytes."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console

from portable_fusions import explain
from portable_fusions.cli import common, display
from portable_fusions.cli.common import DTYPES_BY_NAME, UsageError, whole_number
from portable_fusions.cli.workloads import peers, timing
from portable_fusions.cli.workloads.cases import BY_NAME, Case
from portable_fusions.device import Device
from portable_fusions.runtime import modes
from portable_fusions.spec import Tensors
from portable_fusions.verify import bits

DEFAULT_DEVICE = "default: the first GPU, or the CPU if there is none"
SETS = 8  # of operands: together they exceed any cache at the default sizes
_IN_MLP = ("swiglu", "packed_swiglu", "gelu_tanh", "geglu")  # three times as wide, as in FLUX.2
_CONTENDERS = ("eager", "fused", "inductor", "liger")

# Builds operands from a function like randn: at full size, or tiny, to time the host.
Example = Callable[[Callable[..., torch.Tensor], bool], Tensors]


def _matrix(text: str) -> tuple[int, int]:
    if text.count("x") != 1:
        raise argparse.ArgumentTypeError(f"expected N x K, such as 14336x4096, not {text!r}")
    columns, depth = map(whole_number(1), text.split("x"))
    return columns, depth


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="the ops to time (default: all)")
    add("--tokens", type=whole_number(1), default=4608, help="rows (4608)")
    add("--width", type=whole_number(2, 2), default=3072, help="the model's width (3072)")
    common.add_dtype(parser, "of the operands")
    add("--rounds", type=whole_number(1), default=15, help="timed rounds (15)")
    add("--no-peers", action="store_true", help="leave out Inductor and Liger-Kernel")
    add = parser.add_argument_group("linear_swiglu and its kin").add_argument
    add("--weights", type=_matrix, nargs="+", metavar="NxK", help="(an MLP's: 3 x width, by width)")
    add("--rows", type=whole_number(1), nargs="+", metavar="N", help="(8, or --tokens if fewer)")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    where, known = common.choose_device(arguments.device), BY_NAME
    if unknown := [name for name in arguments.ops if name not in known]:
        raise UsageError(f"unknown op {unknown[0]!r}; valid ops: {', '.join(known)}")
    chosen = [known[name] for name in dict.fromkeys(arguments.ops or known)]
    if (arguments.weights or arguments.rows) and not any(case.weights for case in chosen):
        raise UsageError("--weights and --rows are for linear_swiglu and its kin: name one of them")
    cases = [(case, example) for case in chosen for example in _examples(case, arguments)]
    advice = f"{where} has too little free memory: try a smaller --tokens, --width or --weights"
    with common.memory_advice(advice), where.entered(), torch.no_grad():
        rows = [_measure(*case, where, arguments) for case in display.progress(cases, "Timing ops")]
    return {
        "status": "failed" if any(map(_has_failed, rows)) else "passed",
        "device": common.describe_device(where),
        "dtype": arguments.dtype,
        "mode": modes.current().name,
        "ops": rows,
    }


def _has_failed(row: dict[str, Any]) -> bool:
    return row["fused"]["differing"] > 0 and row["error"] is None


def _examples(case: Case, arguments: argparse.Namespace) -> list[Example]:
    width, tokens = arguments.width, arguments.tokens
    if not case.weights:
        width *= 3 if case.name in _IN_MLP else 1
        return [lambda make, tiny: case.example(make, 1 if tiny else tokens, width)]

    def product(rows: int, weight: tuple[int, int], make: Any, tiny: bool) -> Tensors:
        return case.product(make, rows, *weight)

    return [
        functools.partial(product, rows, weight)
        for weight in arguments.weights
        or [(width * (1 if case.name == "linear_qkv" else 3), width)]
        for rows in arguments.rows or [min(tokens, 8)]
    ]


def _measure(
    case: Case, example: Example, where: Device, arguments: argparse.Namespace
) -> dict[str, Any]:
    generator = torch.Generator(where.handle).manual_seed(0)
    dtype = DTYPES_BY_NAME[arguments.dtype]

    def make(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=where.handle)

    first = example(make, False)
    sets = [first, *(example(make, False) for _ in range(SETS - 1))]
    expected = case.expected(first)
    functions = {"eager": case.eager, "fused": case.as_users_call_it()}
    for _ in range(2):  # a traced function runs its own code the first time
        functions["fused"](*first)
    absent: dict[str, str] = {}
    if not arguments.no_peers:
        found, absent = peers.find(case, first)
        functions.update(found)

    moved = sum(tensor.nbytes for tensor in (*first, *expected))
    sources: list[Tensors] = [(make(moved // 2 // dtype.itemsize),) for _ in range(SETS)]
    timers = {label: timing.device_timer(where, each, sets) for label, each in functions.items()}
    # A graph runs some sizes of clone slowly, so a kernel that moves the same bytes competes too.
    timers |= {f.__name__: timing.device_timer(where, f, sources) for f in (torch.clone, torch.neg)}
    times = timing.medians(timers, arguments.rounds)

    tiny = example(make, True)
    functions["fused"](*tiny)
    host_timers = {
        "eager": timing.host_timer(where, case.fused.function, (*tiny, *case.numbers)),
        "fused": timing.host_timer(where, functions["fused"], tiny),
    }
    host_times = timing.medians(host_timers, arguments.rounds)
    results = {
        label: {
            "us": times[label],
            "host_us": host_times.get(label),
            "differing": _differing(function(*first), expected),
        }
        for label, function in functions.items()
    }
    decision = explain(functions["fused"], *first) if case.is_traced else case.decision(first)
    return {
        "op": case.name,
        "shape": list(expected[0].shape),
        "weight": list(first[1].shape) if case.weights else None,
        "values": sum(each.numel() for each in expected),
        "bytes": moved,
        "kernel": decision.kernel,
        "reason": decision.reason,
        "error": decision.error,
        "copy_us": min(times["clone"], times["neg"]),
        **{label: results.get(label) for label in _CONTENDERS},
        "absent": absent,
    }


def _differing(result: Any, expected: Tensors) -> int:
    results = result if isinstance(result, tuple) else (result,)
    return sum(map(bits.count_differences, results, expected))


def show(document: dict[str, Any], console: Console) -> None:
    console.print(display.versions_line(document))
    console.print(f"{display.device_line(document['device'])}, {document['dtype']}", style="bold")
    headers = ("op", "result", *_CONTENDERS, "copy", "fused / copy", "host: eager, fused")
    rows = [
        (
            row["op"] + (", {} x {}".format(*row["weight"]) if row["weight"] else ""),
            " x ".join(map(str, row["shape"])),
            *(_cell(row[label]) for label in _CONTENDERS),
            f"{row['copy_us']:.1f}",
            f"{row['fused']['us'] / row['copy_us']:.2f}",
            f"{row['eager']['host_us']:.1f}, {row['fused']['host_us']:.1f}",
        )
        for row in document["ops"]
    ]
    console.print(display.table(headers, rows))
    console.print("Microseconds per call. In brackets: how many values differ from eager's.")
    notes = [f"Ran eager: {row['reason']}" for row in document["ops"] if not row["kernel"]]
    notes += [f"{row['op']}: {row['reason']}" for row in document["ops"] if row["error"]]
    notes += [f"No {k}: {why}" for row in document["ops"] for k, why in row["absent"].items()]
    for note in dict.fromkeys(notes):
        console.print(note)
    if document["status"] == "failed":
        console.print("FAILED: a fused result differs from eager's.", style="bold")


def _cell(result: dict[str, Any] | None) -> str:
    return "-" if result is None else f"{result['us']:.1f} ({result['differing']:,})"
