"""Compiles a vendor's registry to machine code, without a GPU, and prints it as JSON.

It is a program because Triton cannot both interpret and compile in one process.
"""

import dataclasses
import importlib
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from portable_fusions import layout
from portable_fusions.ops import OPS
from portable_fusions.spec import Call, dtype_name

TARGETS = {
    "cuda": (GPUTarget("cuda", 90, 32), "ptx"),
    "rocm": (GPUTarget("hip", "gfx942", 64), "amdgcn"),
}


@dataclasses.dataclass
class OfflineDriver:
    """Just enough of a driver for the same JIT path that a launch takes."""

    target: GPUTarget

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def build(op, kernel, dtype, tokens=16, options=None, **constants):
    tensors, scalars = op.example(lambda *shape: torch.zeros(shape, dtype=dtype), tokens, 3072)
    outs = op.expected(tensors, scalars)
    views = tuple(map(layout.view_of, tensors))
    first, *others = map(layout.view_of, outs)
    launch = kernel.plan(Call(first, views, tuple(others)))
    if launch.prepare:
        tensors, scalars = launch.prepare(tensors, scalars)
    fixed = (*launch.numbers, *{**launch.constants, **constants}.values())
    options = {**launch.options, **(options or {})}
    return launch.source.warmup(*outs, *tensors, *scalars, *fixed, grid=(1,), **options)


def main(vendor):
    target, language = TARGETS[vendor]
    triton.runtime.driver.set_active(OfflineDriver(target))
    backend = importlib.import_module(f"portable_fusions.backends.{vendor}").BACKEND
    ladders = backend.tuned.get("sm90", backend).ladders
    kernels, controls = {}, {}
    for op in OPS:
        for kernel in ladders.get(op.name, ()):
            for dtype in kernel.dtypes:
                compiled = build(op, kernel, dtype)
                # Eager's mean has other orders below 16 rows, and each is a binary of its own.
                lengths = (17, 40) if op.name.startswith(("llama", "gemma")) else (1, 17)
                others = {build(op, kernel, dtype, tokens).hash for tokens in lengths}
                kernels[f"{kernel.name} {dtype_name(dtype)}"] = {
                    "code": compiled.asm[language],
                    "same_for_any_length": others == {compiled.hash},
                }
            if op.name == "gated_residual":
                half = (op, kernel, torch.float16)
                controls = {
                    "contracted": build(*half, options={"enable_fp_fusion": True}, BY_BITS=False),
                    "unaligned": build(*half, VECTOR=1),
                }
    controls = {name: compiled.asm[language] for name, compiled in controls.items()}
    print(json.dumps({"kernels": kernels, "controls": controls}))


if __name__ == "__main__":
    main(sys.argv[1])
