"""What each of two processes does for test_parallel.py: gloo, and interpreted kernels."""

import os
import runpy
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import portable_fusions as pf
from portable_fusions import compat
from tests.support import simulation
from tests.support.checks import EAGER, OPS, arguments, assert_identical, calls
from tests.support.processes import ROOT

CPU = torch.device("cpu")


def randn(*shape):
    return torch.randn(shape).bfloat16()


def check_op(op, args, *, is_fused):
    with calls() as made:
        result = op(*args)
    with pf.mode("off"):
        expected = op(*args)
    assert [kernel is not None for kernel, _ in made] == [is_fused], made
    assert (pf.explain(op, *args).kernel is not None) == is_fused
    assert type(result) is DTensor
    assert (result.placements, result.stride()) == (expected.placements, expected.stride())
    assert_identical(result.full_tensor(), expected.full_tensor())


def ops_on_dtensors(mesh):
    def cut(tensors, axis):
        return [
            distribute_tensor(t, mesh, [Shard(axis) if t.shape[axis] > 1 else Replicate()])
            for t in tensors
        ]

    for op in OPS:
        args = arguments(op, randn, 2, 5, 64)
        check_op(op, cut(args, 0), is_fused=True)
        check_op(op, cut(args, 1), is_fused=True)  # into three tokens and two
        check_op(op, [distribute_tensor(t, mesh, [Replicate()]) for t in args], is_fused=True)
        check_op(op, cut(args, 2), is_fused=op in (pf.swiglu, pf.gated_residual))
    gate, up = arguments(pf.swiglu, randn, 2, 4, 64)
    check_op(pf.swiglu, [*cut([gate], 0), *cut([up], 1)], is_fused=False)
    check_op(pf.swiglu, [DTensor.from_local(gate, mesh, [Partial()])] * 2, is_fused=False)
    assert_identical(pf.swiglu(*cut([gate, up], 2)).full_tensor(), EAGER[pf.swiglu](gate, up))

    if compat.RELEASE >= (2, 11):  # in torch 2.8, a DTensor cannot run the expression
        [heads] = cut([randn(1, 3, 4, 32)], 2)
        rest = [distribute_tensor(t, mesh, [Replicate()]) for t in (randn(32), *randn(2, 3, 32))]
        check_op(pf.rms_norm_rope, [heads, *rest], is_fused=True)


def diffusers_tensor_parallelism(mesh):
    import diffusers

    from tests.support.stacks import Denoiser

    diffusers.hooks.tensor_parallel._SUPPORTED_TP_DEVICES += ("cpu",)
    for patch_first in (True, False):
        pair = Denoiser(CPU)
        if patch_first:
            pair.patch()
        pair.change(
            lambda m: m.enable_parallelism(config=diffusers.TensorParallelConfig(mesh=mesh))
        )
        assert type(pair.model.transformer_blocks[0].attn.to_q.weight) is DTensor
        pair.patch()
        pair.check(), pair.check()
        assert pair.fused["silu_mul"] == 3, pf.report(pair.model)
    return pair


class Communicating(torch.nn.SiLU):
    def forward(self, x):
        return super().forward(funcol.all_reduce(x, "sum", dist.group.WORLD))


def a_block_that_communicates():
    from tests.support.stacks import Denoiser

    pair = Denoiser(CPU)
    pair.change(lambda m: setattr(m.transformer_blocks[0].ff.act_fn, "gate_fn", Communicating()))
    if dist.get_rank() == 0:  # one call more or less would wait for the other rank for ever
        pair.patch()
    for _ in range(2):
        pair.check()
    assert pair.fused or dist.get_rank() != 0


def ranks_with_different_verdicts(pair, monkeypatch):
    from portable_fusions.runtime import obstacles
    from portable_fusions.verify import gate

    def mismatch(pairs, what):
        raise gate.Mismatch("differs on this rank")

    if dist.get_rank() == 1:
        monkeypatch.setattr(gate, "_verdicts", {})
        monkeypatch.setattr(gate, "compare", mismatch)
        obstacles.forget()
    with warnings.catch_warnings(record=True):
        pair.check()
    assert bool(pair.fused) == (dist.get_rank() == 0)


def main():
    simulation.install()
    import diffusers.hooks.tensor_parallel  # noqa: F401

    from portable_fusions import backends, device

    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(backends, "_found", {device.of(CPU): simulation.registry()})
    simulation.attach(monkeypatch)
    simulation.skip_probes(monkeypatch)
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda *arguments: CPU)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (2,))

    runpy.run_path(str(ROOT / "examples/tensor_parallel.py"))
    ops_on_dtensors(mesh)
    a_block_that_communicates()
    ranks_with_different_verdicts(diffusers_tensor_parallelism(mesh), monkeypatch)
    dist.barrier()
    print(f"rank {dist.get_rank()}: done")
    sys.stdout.flush()
    os._exit(0)  # gloo can abort while the interpreter shuts down


if __name__ == "__main__":
    main()
