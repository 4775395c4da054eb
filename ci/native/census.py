"""``python -m ci.native.census FILE [MODEL ...]`` pickles the launches of the census's models.

Each model runs on the CPU at its real size, with weights of zeros and products that do nothing.
That gives the programs that it would give a GPU, which are then planned for each target.
"""

import contextlib
import dataclasses
import gc
import math
import pickle
import sys
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import accelerate
import torch
from torch.utils._pytree import tree_map_only

import portable_fusions as pf
from benchmarks.zoo import CENSUS, ZOO, Builder
from ci.targets import TARGETS
from portable_fusions import backends, device
from portable_fusions.backends.registry import Registry
from portable_fusions.compat import aten
from portable_fusions.compiler import convolutions, group_norms, grouping, recasting
from portable_fusions.compiler.choosing import Choices
from portable_fusions.compiler.program import Program
from portable_fusions.regions import paying
from portable_fusions.runtime import planning, recording
from portable_fusions.runtime.fused import Fused
from portable_fusions.spec import Launch, Unsupported
from tests.support import registries

_IDLE = (
    *("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "convolution"),
    "_scaled_dot_product_flash_attention_for_cpu",
)


class _Unfilled(Builder):
    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        with super()._seeded(), accelerate.init_empty_weights(include_buffers=False):
            yield

    def _finished(self, model: Any, in_fp32: Any) -> Any:
        """All weights are views of the same zeros."""
        zeros = torch.zeros(4 * max(each.numel() for each in model.parameters()), dtype=torch.uint8)
        for name, weight in [*model.named_parameters(remove_duplicate=False)]:
            dtype = torch.float32 if set(in_fp32 or ()) & set(name.split(".")) else self.dtype
            own = zeros.view(dtype)[: weight.numel()].view(weight.shape)
            owner, _, name = name.rpartition(".")
            setattr(model.get_submodule(owner), name, torch.nn.Parameter(own, requires_grad=False))
        return model.eval()


def _idle(op: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, lambda x: _like(x, "meta"), (args, kwargs))
        return tree_map_only(torch.Tensor, lambda x: _like(x, "cpu").zero_(), op(*args, **kwargs))

    return run


def _like(x: torch.Tensor, where: str) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=where)


def _rms_norm(x: torch.Tensor, shape: list[int], *rest: Any) -> Any:
    """A GPU has this as one op."""
    kept = *x.shape[: -len(shape)], *[1] * len(shape)
    return x.new_zeros(x.shape), x.new_zeros(kept, dtype=torch.float32)


def _answering(answer: Any) -> Any:
    """A mock would keep each tensor that it is given."""
    return lambda *call: answer


@contextlib.contextmanager
def _listing_programs() -> Iterator[list[Program]]:
    programs: list[Program] = []

    def plan(request: planning.Request) -> Any:
        with contextlib.suppress(Unsupported):
            given = request.function, request.tensors, request.others, request.where.handle
            programs.append(recording.record(*given))
        return request.eager("it is only listed"), planning.Outcome()

    library = torch.library.Library("aten", "IMPL")
    for name in _IDLE:
        library.impl(name, _idle(getattr(torch.ops.aten, name).default), "CPU")
    library.impl("_fused_rms_norm", _rms_norm, "CPU")
    torch.library._impls.difference_update(library._op_impls)  # they pass for the vendor's own
    with (
        mock.patch.object(planning, "plan", plan),
        mock.patch.object(Fused, "expect", _answering(None)),
        mock.patch.object(paying, "WARM", math.inf),
        mock.patch.object(aten, "adds_bias_apart", _answering(True)),
        mock.patch.dict(
            backends._found, {device.of(torch.device("cpu")): registries.registry("cuda")}
        ),
        torch.no_grad(),
    ):
        yield programs


def _launches(program: Program, registry: Registry) -> Iterator[Launch]:
    """With its convolutions as eager has them, and in their first other form."""
    choices, order = Choices(registry), registry.group_norms[0]
    program = recasting.recast(program)
    program = group_norms.spelled_out(program, choices, lambda norm: norm._replace(order=order))
    reformed = (convolutions.reformed(program, lambda *form, x=x: x) for x in (False, True))
    for each in {id(each): each for each in reformed}.values():
        with contextlib.suppress(Unsupported):
            for job in planning.jobs_of(grouping.stages_of(each, choices)):
                pointers = tuple(x._replace(buffer=None) for x in job.launch.pointers)
                yield dataclasses.replace(job.launch, pointers=pointers)


def main(out: str, *names: str) -> None:
    """For each target, the file has a ``(model, launch)`` with each binary's largest launch."""
    offered = {x: registries.registry(v, x) for v, targets in TARGETS.items() for x in targets}
    found: dict[str, dict[Hashable, Any]] = {target: {} for target in offered}
    warnings.simplefilter("ignore")
    with _listing_programs() as programs:
        for name in names or CENSUS:
            model, run = ZOO[name](_Unfilled("cpu"))
            pf.patch(model)
            for _ in range(2):  # the first call runs the model's own code
                run()
            assert programs, f"nothing of {name} was planned"
            for target, registry in offered.items():
                for launch in (x for each in programs for x in _launches(each, registry)):
                    known = found[target].setdefault(launch.binary, (name, launch))
                    found[target][launch.binary] = max(
                        known, (name, launch), key=lambda x: x[1].programs
                    )
            print(f"{name}: {len(programs)} programs", flush=True)
            del model, run, programs[:]
            gc.collect()
    Path(out).write_bytes(pickle.dumps({x: [*each.values()] for x, each in found.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
