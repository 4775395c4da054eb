"""The gates for a kernel that takes the place of the vendor's BLAS: its bits, and its speed.

How the BLAS sums depends on the shape, on the library's version and on its settings, and it does
not say. So the order is found by trying, and finding none is no fault.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from portable_fusions import compat, layout
from portable_fusions.spec import MOST_DECODED_ROWS, Tensors, Unsupported
from portable_fusions.verify import bits, gate, handwritten, timing
from portable_fusions.verify.handwritten import Trial
from portable_fusions.verify.samples import Samples

NO_MIRROR = "the BLAS sums this shape in an order that the kernel cannot mirror"
_MOST_SLICES = 32
_REFERENCE_BYTES = 2**25  # of fp64 weights at a time
_PROBED_COLUMNS = 72


class Finding(NamedTuple):
    """``error`` is None for identical bits, and otherwise the kernel's and eager's."""

    slices: tuple[int, ...]
    error: tuple[float, float] | None
    speedup: float
    compared: int

    @property
    def reason(self) -> str:
        speed = f"at {self.speedup:.2f}x its speed"
        if self.error is not None:
            ours, eagers = self.error
            return (
                f"approximate: error {ours:.1e} against fp64, where eager has {eagers:.1e}, {speed}"
            )
        counts = " and ".join(map(str, dict.fromkeys(self.slices)))
        split = f", summing K in {counts} slices as the BLAS does" * (max(self.slices) > 1)
        return f"{gate.VERIFIED}{split}, {speed}"


def admit(trial: Trial, *, may_approximate: bool, has_rival: bool) -> Finding:
    """Raises :class:`Unsupported` as ``gate.admit`` does."""
    if compat.blas_tunes_itself():
        raise Unsupported("TunableOp may change how the BLAS sums")
    views = *trial.call.inputs, *trial.call.outs
    # Eager folds dense rows into one matrix, so a short prompt is like a batch of as many tokens.
    shapes = tuple(
        (math.prod(x.shape[:-1]), x.shape[-1]) if x == layout.dense(x.shape, x.dtype) else x.shape
        for x in views
    )
    question = trial.launch.binary, shapes, may_approximate, compat.blas_settings()
    examine = functools.partial(_examine, trial, may_approximate)
    return gate.admit(trial.device, question, trial.name, examine, has_rival=has_rival)


def _examine(trial: Trial, may_approximate: bool) -> Finding:
    error, compared = None, 0
    if exact := _mirroring(trial):
        trial, compared = exact, handwritten.check(exact, probes(exact))
    elif may_approximate:
        error = _bounded_error(trial)
    else:
        raise Unsupported(NO_MIRROR)
    speedup = timing.measure_speedup(
        trial.device, trial.expected, functools.partial(trial.run, trial.expected())
    )
    if speedup <= 1:
        raise Unsupported(f"one launch has {speedup:.2f}x eager's speed on this shape")
    return Finding(trial.call.slices, error, speedup, compared)


def probes(live: Trial) -> Iterator[Tensors]:
    """The BLAS chooses its order by the whole shape, so a probe's weight is repeated to fill it."""
    x, *weights = live.tensors
    depth, counts = x.shape[-1], [len(each) for each in weights]
    *summing, identity = _operands(Samples(x.dtype), depth)
    for rows, weight, _ in summing:
        # With an odd period, the halves of a packed weight differ. The weights share their memory.
        lines = torch.arange(max(counts) + 16, device=x.device) % (_PROBED_COLUMNS - 1)
        pool, rows = weight.to(x.device)[lines], rows[: x.numel() // depth].to(x.device)
        yield rows.view(x.shape), *(pool[8 * i :][:count] for i, count in enumerate(counts))
    if len(weights) < 3:  # these sums are exact in any order
        rows, *pair = (F.pad(each.to(x.device), (0, depth - each.shape[-1])) for each in identity)
        yield rows, *(pair if len(weights) == 2 else [torch.cat(pair)])


def _operands(make: Samples, depth: int) -> Iterator[Tensors]:
    rows = MOST_DECODED_ROWS
    shape = (rows + 2 * _PROBED_COLUMNS, depth)

    def parts(values: torch.Tensor) -> Tensors:
        return tuple(map(torch.clone, values.split([rows, _PROBED_COLUMNS, _PROBED_COLUMNS])))

    # Each product has its negative far away, so a sum holds only the roundings made on the way.
    values, half = make.normal(*shape, std=1e4 / math.sqrt(depth)), depth // 2
    values[:, :half] = values[:, depth - half :].flip(-1)
    values[:rows, :half] *= -1
    if depth % 2:
        values[:rows, half] = 0
    yield parts(values)
    yield parts(make.normal(*shape, std=1.5 * depth**-0.25))
    values = make.normal(*shape, std=depth**-0.25)
    values[rows:, depth // 3] = make.refolded(make.specials(), len(values) - rows)[0]
    yield parts(values)

    # Under an identity matrix, each finite value of the dtype reaches the activation as it is.
    side = min(rows, 2 ** (depth.bit_length() - 1))
    gate = make.every_value().nan_to_num(0.0, 0.0, 0.0).view(-1, side)
    yield torch.eye(side, dtype=gate.dtype, device="cpu"), gate, torch.ones_like(gate)


def _mirroring(trial: Trial) -> Trial | None:
    """The trial with K sliced as the BLAS slices it, going by the first probe, or None."""
    probe, results = trial.probe(next(probes(trial))), len(trial.call.outs)
    candidates = {n: probe.sliced((n,) * results) for n in range(_MOST_SLICES, 0, -1)}
    orders = {candidate.launch.numbers: n for n, candidate in candidates.items()}
    found: dict[int, int] = {}  # for each result
    for slices in sorted(orders.values()):
        for position, pair in enumerate(candidates[slices].outputs()):
            if not bits.count_differences(*pair):
                found.setdefault(position, slices)
        if len(found) == results:
            return trial.sliced(tuple(found[position] for position in range(results)))
    return None


def _bounded_error(trial: Trial) -> tuple[float, float]:
    """The worst ``|result - exact| / |exact|``, in the 2-norm, for the kernel and for eager.

    The first probe is left out: its sums cancel, so every order is far from exact there.
    """
    worst, epsilon = (0.0, 0.0), torch.finfo(trial.tensors[0].dtype).eps
    for each in itertools.chain(
        map(trial.probe, itertools.islice(probes(trial), 1, None)), [trial]
    ):
        result, expected = (torch.cat(parts, -1) for parts in zip(*each.outputs(), strict=True))
        exact = _in_fp64(each)
        result, expected = result.to(exact.device), expected.to(exact.device)
        finite = exact.isfinite() & expected.isfinite()
        size = float(exact[finite].norm()) or 1.0
        ours, eagers = (float((t - exact)[finite].norm()) / size for t in (result, expected))
        if not ours <= max(epsilon, 2 * eagers):
            raise gate.KernelFault(f"has an error of {ours:.1e}, where eager has {eagers:.1e}")
        worst = max(worst, (ours, eagers))
    return worst


def _in_fp64(trial: Trial) -> torch.Tensor:
    """The results side by side."""
    x, *weights = (each if trial.device.has_fp64 else each.cpu() for each in trial.tensors)
    columns, depth = trial.call.outs[0].shape[-1], x.shape[-1]
    count = -(-16 * depth * columns // _REFERENCE_BYTES)
    stacked = 2 if len(weights) == 1 else 1  # a packed weight holds two
    stacks = [weight.view(stacked, -1, depth).tensor_split(count, 1) for weight in weights]
    pieces = [
        trial.expected(x.double(), *(part.double().flatten(0, 1) for part in parts))
        for parts in zip(*stacks, strict=True)
    ]
    return torch.cat([piece for result in zip(*pieces, strict=True) for piece in result], -1)
