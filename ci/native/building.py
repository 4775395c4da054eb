"""Compiles a registered kernel for a GPU that is not here, by the path that a launch takes."""

import dataclasses
import functools
import re
import types
from collections.abc import Iterator
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from ci.targets import TARGETS
from portable_fusions import layout
from portable_fusions.backends import ladders
from portable_fusions.ops import OPS
from portable_fusions.spec import Arguments, Call, Kernel, Launch, Op, Unsupported, dtype_name
from tests.support import registries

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


@dataclasses.dataclass(frozen=True)
class Case:
    """A kernel of a target's registry, on its op's typical call."""

    target: str
    op: Op
    kernel: Kernel
    dtype: torch.dtype
    width: int = 3072
    tokens: int = 40

    def __str__(self) -> str:
        return f"{self.target}-{self.kernel.name}-{dtype_name(self.dtype)}-{self.width}"

    def planned(self, given: Arguments | None = None) -> tuple[Launch, list[Any]]:
        """The launch, and the kernel's results, tensors and scalars."""
        make = lambda *shape: torch.empty(shape, dtype=self.dtype, device="meta")  # noqa: E731
        tensors, scalars = given or self.op.example(make, self.tokens, self.width)
        outs = [torch.empty_like(each) for each in self.op.expected(tensors, scalars)]
        first, *others = map(layout.view_of, outs)
        launch = self.kernel.plan(Call(first, tuple(map(layout.view_of, tensors)), tuple(others)))
        if launch.prepare:
            tensors, scalars = launch.prepare(tensors, scalars)
        return launch, [*outs, *tensors, *scalars]

    def build(self, given: Arguments | None = None, **changes: Any) -> Any:
        """Changes are to constants if in upper case, and otherwise to launch options."""
        launch, arguments = self.planned(given)
        constants = {name: changes.pop(name, value) for name, value in launch.constants.items()}
        triton.runtime.driver.set_active(OfflineDriver(self.target))
        arguments += [*launch.numbers, *constants.values()]
        return launch.source.warmup(*arguments, grid=(1,), **{**launch.options, **changes})


@functools.cache
def registry(target: str, release: tuple[int, int] = RELEASES[0]) -> dict[str, tuple[Kernel, ...]]:
    # With so few units, Intel's newest order has its variant for many rows.
    return ladders.build(registries.profile(VENDORS[target], target, release, execution_units=4))


def case(target: str, name: str, dtype: torch.dtype, **sizes: int) -> Case:
    """The kernel of that name, or else the first whose name begins so."""
    [op] = (op for op in OPS if op.name == re.split("[.:]", name)[0])
    found = [each for each in registry(target)[op.name] if each.name.startswith(name)]
    kernel = next((each for each in found if each.name == name), found[0])
    return Case(target, op, kernel, dtype, **sizes)


def cases(target: str, *, quick: bool) -> Iterator[Case]:
    """One for each binary that the target's registry can ask for; if quick, only in bf16."""
    seen = set()
    for release in RELEASES[:1] if quick else RELEASES:
        for op in OPS:
            for kernel in registry(target, release)[op.name]:
                for dtype in kernel.dtypes[:1] if quick else kernel.dtypes:
                    found = Case(target, op, kernel, dtype)
                    try:
                        launch, _ = found.planned()
                    except Unsupported:  # at this width; it has a narrower one
                        found = dataclasses.replace(found, width=1024)
                        launch, _ = found.planned()
                    binary = (kernel.rung, dtype, *launch.constants.values())
                    if binary not in seen:
                        seen.add(binary)
                        yield found
