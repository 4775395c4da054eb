"""Times the zoo's models eager, patched and under Inductor: ``python -m benchmarks.census OUT``.

Each model has a process and empty caches of its own. They are built and compiled side by side,
and then timed one at a time, with the contenders taking turns.
"""

import argparse
import json
import re
import signal
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch

import portable_fusions as pf
from benchmarks import workers
from benchmarks.zoo import CENSUS, ZOO, Builder
from benchmarks.zoo.decoding import DECODING
from portable_fusions.cli import common
from portable_fusions.cli.workloads import timing
from portable_fusions.device import Device
from portable_fusions.verify import bits

# Inductor does not finish these within the limit.
BEYOND_INDUCTOR = "qwen3.5-9b", "granite4-h-micro", "vae-wan"
# With graphs, timings decide what is captured and joined, so those calls are made alone. The calls
# between them trace, and are made side by side again.
_FIRST_CALLS, _LATER_CALLS = {"graphs": 3}, (5, 3, 12)
_CONVOLUTIONAL = re.compile("Res(net|idual)Block")
_ALL = ZOO | DECODING
_MODULE = "benchmarks.census"
_THREADS = {"TORCHINDUCTOR_COMPILE_THREADS": "2", "OMP_NUM_THREADS": "1"}

Run = Callable[[], torch.Tensor]


def compile_blocks(model: Any) -> None:
    """Each repeated block, as diffusers advises, or the whole model if it has none."""
    modules = [*model.modules()]
    lists = [each for each in modules if isinstance(each, torch.nn.ModuleList) and len(each) > 1]
    blocks = [block for each in lists for block in each if next(block.children(), None) is not None]
    if any(_CONVOLUTIONAL.search(type(each).__name__) for each in modules):
        pattern = f"{_CONVOLUTIONAL.pattern}|BasicTransformerBlock"
        blocks = [each for each in modules if re.search(pattern, type(each).__name__)]
    inner = {each for block in blocks for each in block.modules() if each is not block}
    torch._dynamo.config.recompile_limit = 64
    for block in [each for each in blocks if each not in inner] or [model]:
        block.compile(dynamic=False)


CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "patched": pf.patch,
    "inductor": compile_blocks,
    "graphs": lambda model: pf.patch(model, graphs=True),
    "reduce-overhead": lambda model: model.compile(mode="reduce-overhead"),
}


def wall_ms(where: Device, run: Run) -> float:
    """The first call only warms the card up, unless it is long."""
    first = timing.wall_seconds(where, run)[0]
    seconds = [first] if first > 0.5 else []
    while sum(seconds) < 0.1:
        seconds.append(timing.wall_seconds(where, run)[0])
    return statistics.mean(seconds) * 1e3


def kernel_ms(where: Device, run: Run) -> float:
    """The sum of the kernels' times, which a noisy host does not move."""
    activities = torch.profiler.supported_activities()
    on_device = activities - {torch.profiler.ProfilerActivity.CPU}
    with torch.profiler.profile(activities=on_device or activities, acc_events=True) as profile:
        timing.wall_seconds(where, run)
    kernels = (each for each in profile.key_averages() if each.device_type.name != "CPU")
    return sum(each.self_device_time_total for each in kernels if not each.is_user_annotation) / 1e3


def peak_bytes(where: Device, run: Run) -> int | None:
    """Above what is held before the call."""
    where.reset_peak_memory()
    before = where.peak_memory()
    run()
    return before and (where.peak_memory() or 0) - before


def measure(options: argparse.Namespace, wait: Callable[[], Any]) -> dict[str, Any]:
    """``NAME:float16`` chooses another dtype."""
    where, (name, _, dtype) = common.choose_device(options.device), options.worker.partition(":")
    signal.signal(signal.SIGALRM, signal.default_int_handler)

    def build(original: Any = None) -> Any:
        chosen = getattr(torch, dtype or "bfloat16")
        return _ALL[name](Builder(str(where), chosen, tiny=options.tiny, original=original))

    (eager, run), is_brief = build(), name not in DECODING
    runs, expected = {"eager": run}, run()
    found: dict[str, Any] = {"eager": {"finite": bool(expected.isfinite().all())}}
    for label in options.contenders:
        if label == "inductor" and name in BEYOND_INDUCTOR:
            continue
        model, run = build(eager)
        where.release_cached_memory()
        signal.alarm(options.limit)
        try:
            CONTENDERS[label](model)
            calls = range(_FIRST_CALLS.get(label, 5) if is_brief else 3)
            differing = max(bits.count_differences(run(), expected) for _ in calls)
            runs[label], found[label] = run, {"differing_share": differing / expected.numel()}
        except (Exception, KeyboardInterrupt) as error:
            print(f"{name}, {label}: {error!r:.300}", file=sys.stderr)
        signal.alarm(0)
        where.release_cached_memory()
    for calls in _LATER_CALLS:
        wait()
        for _ in range(calls * ("graphs" in runs and is_brief)):
            share = bits.count_differences(runs["graphs"](), expected) / expected.numel()
            found["graphs"]["differing_share"] = max(share, found["graphs"]["differing_share"])
    control = {"control": runs["eager"]} if is_brief else {}  # which shows the wall clock's noise
    timed = runs | control
    rounds = [{label: wall_ms(where, run) for label, run in timed.items()} for _ in range(3)]
    for label in timed:
        found.setdefault(label, {})["wall_ms"] = statistics.median(each[label] for each in rounds)
    for label, run in runs.items() if is_brief else ():
        found[label] |= {"peak_bytes": peak_bytes(where, run), "kernel_ms": kernel_ms(where, run)}
    return found


def lead(options: argparse.Namespace, caches: str) -> None:
    names = options.models or CENSUS
    record: dict[str, Any] = {"status": "failed", "commit": options.commit, "models": {}}
    batches = -(-len(names) // options.at_once)

    for first in range(batches):
        started: Any = {
            name: workers.start(_MODULE, name, caches, **_THREADS) for name in names[first::batches]
        }
        ready = [name for name, each in started.items() if each.stdout.readline()]
        ready = [name for name in ready if workers.resume(started[name]).readline()]
        channels = {name: workers.resume(started[name]) for name in ready}
        for name in [name for name, each in channels.items() if each.readline()]:
            if line := workers.resume(started[name]).readline():
                record["models"][name], setting = json.loads(line)
                record |= setting
            rows = [record["models"].get(each, {}) for each in names]
            exact = [x for x in options.contenders if x in ("patched", "graphs")]
            is_exact = all(
                row.get(x, {}).get("differing_share") == 0 for row in rows for x in exact
            )
            record["status"] = "passed" if is_exact else "failed"
            options.out.write_text(json.dumps(record, indent=1) + "\n")
        for each in started.values():
            each.kill()
        for each in started.values():
            each.wait()
    sys.exit(record["status"] != "passed")


def main() -> None:
    parser = workers.parser_of(_MODULE, __doc__)
    parser.add_argument("--models", nargs="+", metavar="NAME[:DTYPE]", help="of the zoo (all)")
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=["patched", "inductor"]
    )
    parser.add_argument("--at-once", type=int, default=12, help="models on the GPU together (12)")
    parser.add_argument("--limit", type=int, default=300, help="seconds for first calls (300)")
    parser.add_argument("--commit", help="to name in the record")
    options = parser.parse_args()
    if unknown := {each.partition(":")[0] for each in options.models or ()} - _ALL.keys():
        parser.error(f"no such model: {min(unknown)}; valid models: {', '.join(_ALL)}")
    workers.run(options, lead, measure)


if __name__ == "__main__":
    main()
