"""Seeded data built to expose a wrong kernel. The user's random state is never touched."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from portable_fusions import bits
from portable_fusions.spec import Tensors

_MOST_PIECES = 64  # of one probe
_MANY_ROWS = 256  # more than any eager reduction gives to one block


class Probes:
    """Makes CPU tensors of one dtype from a private generator."""

    def __init__(self, dtype: torch.dtype, seed: int = 0) -> None:
        self.dtype = dtype
        self._generator = torch.Generator("cpu").manual_seed(seed)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> torch.Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.normal_(mean, std, generator=self._generator).to(self.dtype)

    def heavy_tailed(self, *shape: int) -> torch.Tensor:
        return self.normal(*shape) * self.normal(*shape, std=2.0).clamp(max=7).exp()

    def every_value(self) -> torch.Tensor:
        """``[64, 1024]``: all 65,536 values of a 16-bit dtype; in fp32, all leading halves."""
        patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32, device="cpu")
        if self.dtype == torch.float32:
            patterns = patterns * 2**16 + torch.empty_like(patterns).random_(
                2**16, generator=self._generator
            )
        values = torch.empty(2**16, dtype=self.dtype, device="cpu")
        bits.as_integers(values).copy_(patterns)
        return values.view(64, 1024)

    def specials(self) -> torch.Tensor:
        """Sixteen values at the edges of the dtype: zeros, subnormals, infinities, NaN."""
        info = torch.finfo(self.dtype)
        edges = [0.0, info.tiny * info.eps, info.tiny, 1.0, 1.0 + info.eps, info.max, torch.inf]
        values = [*edges, *(-edge for edge in edges), torch.nan, 0.3]
        return torch.tensor(values, dtype=self.dtype, device="cpu")

    def special_combinations(self, operands: int) -> tuple[torch.Tensor, ...]:
        """Operands that, position by position, take every combination of special values."""
        grids = torch.meshgrid(*[self.specials()] * operands, indexing="ij")
        return tuple(grid.contiguous() for grid in grids)

    def refolded(self, values: torch.Tensor, width: int) -> torch.Tensor:
        """The values in rows of this width, the last row filled by starting over."""
        places = torch.arange(-(-values.numel() // width) * width, device="cpu")
        return values.flatten()[places % values.numel()].view(-1, width)

    def hard_rows(self, width: int) -> torch.Tensor:
        """``[4, 16, width]``. A large mean, or a few huge values, make order matter most."""
        plain, offset = self.normal(16, width), self.normal(16, width, mean=40.0)
        heavy_tailed = self.heavy_tailed(16, width)
        subnormal = self.normal(16, width, std=torch.finfo(self.dtype).tiny / 4)
        return torch.stack([plain, offset, heavy_tailed, subnormal])

    def swamped_rows(self, width: int) -> torch.Tensor:
        """``[32, width]``, each with one value so large that a square added to its own is lost."""
        rows = self.normal(32, width, mean=0.85, std=0.05)
        places = torch.randint(width, (32, 1), generator=self._generator, device="cpu")
        return rows.scatter(1, places, self.normal(32, 1, mean=4400.0, std=100.0))

    def edge_rows(self, width: int) -> torch.Tensor:
        """``[3, 16, width]``: constant, with one special value, and with a subnormal variance."""
        specials, spiked = self.specials(), self.normal(16, width)
        spiked[:, width // 3] = specials
        faint = self.normal(16, width, std=torch.finfo(self.dtype).tiny ** 0.5 / 4)
        return torch.stack([specials[:, None].expand(16, width), spiked, faint])


def in_pieces(probe: Tensors, live: Tensors, rows: range) -> Iterator[Tensors]:
    """A norm's probe, cut or repeated to row counts within ``rows``. Vectors stay as they are.

    A guess at eager's order may hold for only some of those counts, so both ends are tried.
    """
    outer = probe[0].shape[:-1]
    count = outer.numel()
    flat = [t if t.ndim == 1 else t.expand(*outer, -1).reshape(count, -1) for t in probe]
    sizes = [min(max(count, _MANY_ROWS, rows[0]), rows[-1])]
    if sizes[0].bit_length() > rows[0].bit_length():  # orders change at powers of two
        sizes.append(rows[0])
    for size in sizes:
        for start in range(0, count, max(size, -(-count // _MOST_PIECES))):
            places = torch.arange(start, start + size, device=probe[0].device) % count
            yield tuple(t if t.ndim == 1 else t[places] for t in flat)
