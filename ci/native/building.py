"""Plans a case for a GPU that is not here, and compiles it by the path that a launch takes."""

import dataclasses
import functools
import itertools
import math
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from ci.native import chains
from ci.targets import TARGETS
from portable_fusions.backends.registry import Registry
from portable_fusions.compiler import grouping
from portable_fusions.compiler.choosing import Choices
from portable_fusions.compiler.kernel import Kernel
from portable_fusions.compiler.nodes import Use
from portable_fusions.compiler.program import Program
from portable_fusions.kernels import append, launcher, linear
from portable_fusions.runtime import planning, recording
from portable_fusions.runtime.handwritten import Append, Projections
from portable_fusions.spec import MOST_DECODED_ROWS, Launch, dtype_name
from portable_fusions.verify.handwritten import call_of
from tests.support import registries
from tests.support.eager import ops

ops.install()  # so that the CPU, like a GPU, runs RMSNorm as one op

RELEASES = ((2, 14), (2, 11), (2, 10), (2, 8))  # between them, registries offer every candidate
VENDORS = {target: vendor for vendor, targets in TARGETS.items() for target in targets}
_INTEL = {
    "sub_group_sizes": [16, 32],
    "max_work_group_size": 1024,
    "max_num_sub_groups": 64,
    "has_subgroup_matrix_multiply_accumulate": True,
    "has_subgroup_2d_block_io": True,
}


def gpu_target(target: str) -> GPUTarget:
    if VENDORS[target] == "cuda":
        return GPUTarget("cuda", int(target.removeprefix("sm")), 32)
    if VENDORS[target] == "rocm":
        return GPUTarget("hip", target, 32 if target.startswith("gfx1") else 64)
    # Intel's Triton would build a SYCL program, only to learn the device's name.
    module = triton.backends.backends["intel"].compiler.__init__.__globals__
    unnamed = types.SimpleNamespace(parse_device_arch=lambda _: "")
    module["compile_module_from_src"] = lambda *arguments: unnamed
    return GPUTarget("xpu", _INTEL, 32)


@dataclasses.dataclass
class OfflineDriver:
    """Triton keeps its compiled kernels by device, so each target passes for one."""

    target: str

    def get_current_target(self) -> GPUTarget:
        return gpu_target(self.target)

    def get_current_device(self) -> str:
        return self.target

    def get_current_stream(self, device: str) -> int:
        return 0


def build(launch: Launch, target: str, **options: Any) -> Any:
    triton.runtime.driver.set_active(OfflineDriver(target))
    launch = dataclasses.replace(launch, options={**launch.options, **options})
    return launcher.compiled(launch, gpu_target(target).backend)


def registry(target: str, release: tuple[int, int] = RELEASES[0], **tuning: Any) -> Registry:
    # With so few units, Intel's newest order has its variant for many rows.
    found = registries.registry(VENDORS[target], target, release, execution_units=4)
    return dataclasses.replace(found, tuning=dataclasses.replace(found.tuning, **tuning))


@dataclasses.dataclass(frozen=True)
class Request:
    """A case's typical call, once the gate has ``rejected`` these questions."""

    target: str
    name: str
    dtype: torch.dtype
    registry: Registry
    rejected: frozenset[Hashable] = frozenset()
    width: int = 3072
    tokens: int = 40

    def samples(self) -> list["Sample"]:
        if isinstance(chains.ALL[self.name].fused, Append | Projections):
            return [Sample(self, i, each) for i, each in enumerate(self._handwritten())]
        program = _program(self.name, self.dtype, self.tokens, self.width)
        choices = Choices(self.registry, lambda asked: "no" if asked in self.rejected else None)
        jobs = planning.jobs_of(grouping.stages_of(program, choices))
        return [Sample(self, i, job.launch, job.kernels) for i, job in enumerate(jobs)]

    def rejecting(self, questions: Iterable[Hashable]) -> "Request":
        return dataclasses.replace(self, rejected=self.rejected.union(questions))

    def _handwritten(self) -> Iterator[Launch]:
        case, tuning = chains.ALL[self.name], self.registry.tuning
        make = lambda *shape: torch.empty(shape, dtype=self.dtype, device="meta")  # noqa: E731
        if isinstance(case.fused, Append):
            tensors = case.example(make, self.tokens, self.width)
            yield append.plan(call_of(tensors, case.expected(tensors)), tuning)
        elif self.dtype in case.fused.dtypes:
            rows = 1 + self.tokens % MOST_DECODED_ROWS
            tensors = case.product(make, rows, self.width, self.width)
            call, activation = call_of(tensors, case.expected(tensors)), case.fused._activation
            for tiling, library in itertools.product(tuning.tilings, self.registry.libraries):
                only = dataclasses.replace(tiling, up_to=math.inf)
                gated = functools.partial(linear.plan_gated, activation, library)
                plan = gated if activation else linear.plan_three
                yield plan(call, dataclasses.replace(tuning, tilings=(only,)))


@functools.cache
def _program(name: str, dtype: torch.dtype, tokens: int, width: int) -> Program:
    case = chains.ALL[name]
    tensors = case.example(lambda *shape: torch.ones(shape, dtype=dtype), tokens, width)
    return recording.record(case.fused.function, tensors, case.numbers, torch.device("cpu"))


class Sample(NamedTuple):
    """One of a request's launches. A hand-written one has no ``kernels``, and twins have two."""

    request: Request
    position: int
    launch: Launch
    kernels: tuple[Kernel, ...] = ()

    def __str__(self) -> str:
        target, name, dtype = self.target, self.request.name, dtype_name(self.request.dtype)
        rejections = len(self.request.rejected)
        return f"{target}-{name}-{dtype}-{self.position}" + f"-after{rejections}" * bool(rejections)

    @property
    def target(self) -> str:
        return self.request.target

    @property
    def uses(self) -> list[Use]:
        return [use for kernel in self.kernels for use in kernel.uses]

    def build(self, **options: Any) -> Any:
        return build(self.launch, self.target, **options)

    def changed(self, **changes: Any) -> "Sample":
        """The same launch of a request with these changes."""
        return dataclasses.replace(self.request, **changes).samples()[self.position]


def sample(target: str, name: str, dtype: torch.dtype, **tuning: Any) -> Sample:
    """The case's first launch, with these changes to the registry's tuning."""
    return Request(target, name, dtype, registry(target, **tuning)).samples()[0]


def _questions(found: list[Sample]) -> dict[Hashable, None]:
    return dict.fromkeys(use.question for each in found for use in each.uses if use.question)


def candidates(request: Request) -> Iterator[Sample]:
    """The launches as each spelling or order in turn is rejected, until eager takes that step."""
    first = request.samples()
    yield from first
    for question in _questions(first):
        later, asked = request, {question}
        while asked:
            later = later.rejecting(asked)
            found = later.samples()
            yield from found
            asked = _questions(found).keys() - _questions(first).keys()


def in_two_passes(request: Request) -> list[Sample]:
    """The launches that are left when no order of a sum is eager's."""
    found = request.samples()
    orders = [use.question for each in found for use in each.uses if use.order]
    return in_two_passes(request.rejecting(orders)) if orders else found


def samples(target: str, dtypes: Iterable[torch.dtype], *, quick: bool) -> list[Sample]:
    """One for each binary that the target's registry can ask for; if quick, a few of those."""
    if quick:
        requests = {n: Request(target, n, torch.bfloat16, registry(target)) for n in chains.QUICK}
        found = [each.samples()[0] for each in requests.values()]
        return found + in_two_passes(requests["layer_norm_modulate"])
    distinct = {repr(each): each for each in (registry(target, release) for release in RELEASES)}
    binaries: dict[Hashable, Sample] = {}
    for name, dtype, offered in itertools.product(chains.ALL, dtypes, distinct.values()):
        for each in candidates(Request(target, name, dtype, offered)):
            binaries.setdefault(each.launch.binary, each)
    return list(binaries.values())
