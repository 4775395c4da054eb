"""Time each op at FLUX.2 Klein's sizes beside eager and a device copy. Needs CUDA or ROCm.

Device time is the median of graph replays over rotating inputs and outputs, larger together than
the L2 cache, with the contenders interleaved. The copy moves the bytes that the op must move.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import torch

import portable_fusions as pf
from portable_fusions import bits, device
from portable_fusions.ops import OPS
from portable_fusions.spec import Op, Tensors

SETS, ROUNDS = 8, 31
CASES = {  # tokens, the result's width, and the unused columns before each row of the input
    "swiglu": [(4608, 9216, 0), (4608, 9214, 0)],
    "packed_swiglu": [(4608, 9216, 0), (4608, 9216, 9216), (4096, 9216, 0)],
    "gated_residual": [(4608, 3072, 0), (4096, 3072, 0), (4608, 3071, 0)],
    "layer_norm_modulate": [
        (4096, 3072, 0),
        *((4608, w, 0) for w in (3072, 4096, 6144, 16384, 3071)),
    ],
}
GPU = device.available()[0]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=GPU.handle, dtype=torch.bfloat16)


def medians(timers: Sequence[Callable[[], float]]) -> list[float]:
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def device_timer(function: Callable[..., torch.Tensor], sets: list[Tensors]) -> Callable[[], float]:
    function(*sets[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [function(*args) for args in sets * 2]  # kept, so that each has its own memory

    def timer() -> float:
        graph.replay()  # keeps the device busy while the host queues the timed replay
        start = GPU.record_event()
        graph.replay()
        end = GPU.record_event()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(outputs)

    return timer


def host_timer(function: Callable[..., torch.Tensor], args: Tensors) -> Callable[[], float]:
    def timer() -> float:
        GPU.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            function(*args)
        return (time.perf_counter() - start) * 1e6 / 200

    return timer


def allocated_by(function: Callable[..., torch.Tensor], args: Tensors) -> int:
    key = "requested_bytes.all.allocated"
    before = torch.cuda.memory_stats()[key]
    function(*args)
    return torch.cuda.memory_stats()[key] - before


def measure(op: Op, tokens: int, width: int, unused: int) -> str:
    def make(*shape: int) -> torch.Tensor:
        return randn(*shape[:-1], unused + shape[-1])[..., unused:]

    fused, (first, scalars) = OPS[op], op.example(make, tokens, width)
    sets = [op.example(make, tokens, width)[0] for _ in range(SETS)]

    def eager(*tensors: torch.Tensor) -> torch.Tensor:
        return op.eager(*tensors, *scalars)

    result = fused(*first)
    moved = result.numel() + sum(tensor.numel() for tensor in first)
    sources: list[Tensors] = [(randn(moved // 2),) for _ in range(SETS)]
    # A graph runs some sizes of clone slowly, so a kernel that moves the same bytes competes too.
    copies = [device_timer(copy, sources) for copy in (torch.clone, torch.neg)]
    timers = [device_timer(eager, sets), device_timer(fused, sets), *copies]
    eager_us, fused_us, *copies_us = medians(timers)
    copy_us = min(copies_us)
    return (
        f"| `{op.name}` | {tokens:,} x {width:,}{', sliced' if unused else ''} "
        f"| {eager_us:.1f} | {fused_us:.1f} | {copy_us:.1f} "
        f"| {fused_us / copy_us:.3f} | {bits.count_differences(result, eager(*first))} "
        f"| {allocated_by(fused, first) - result.nbytes} |"
    )


def measure_host(op: Op) -> str:
    tensors, scalars = op.example(randn, 1, 3072)
    eager_us, fused_us = medians(
        [host_timer(op.eager, (*tensors, *scalars)), host_timer(OPS[op], tensors)]
    )
    return f"| `{op.name}` | {eager_us:.1f} | {fused_us:.1f} |"


def import_seconds() -> float:
    program = (
        "import time, torch; start = time.perf_counter(); import portable_fusions; "
        "print(time.perf_counter() - start); assert not torch.cuda.is_initialized()"
    )
    return float(subprocess.check_output([sys.executable, "-c", program]))


def main() -> None:
    print(f"{GPU.name}, torch {torch.__version__}, bfloat16, microseconds\n")
    with pf.mode("auto", strict=True):
        print("| Op | Result | Eager | Fused | Copy | Fused / copy | Differing | Extra bytes |")
        for op in OPS:
            for case in CASES[op.name]:
                print(measure(op, *case))
        print("\n| Op, one token | Eager, host | Fused, host |")
        for op in OPS:
            print(measure_host(op))
    print(f"\nImport after torch: {statistics.median(import_seconds() for _ in range(3)):.3f} s")


if __name__ == "__main__":
    main()
