"""Seeded data built to expose a wrong kernel. The user's random state is never touched."""

from __future__ import annotations

import torch

from portable_fusions.verify import bits


class Samples:
    """Makes tensors of one dtype from a private generator.

    The CPU only draws the numbers. It would share any other op among threads, and where those
    outnumber its free cores, that takes a hundred times as long.
    """

    def __init__(
        self, dtype: torch.dtype, seed: int = 0, device: torch.device | str = "cpu"
    ) -> None:
        self.dtype, self._device = dtype, device
        self._generator = torch.Generator("cpu").manual_seed(seed)

    def _normal(self, shape: tuple[int, ...], mean: float, std: float) -> torch.Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.normal_(mean, std, generator=self._generator)

    def _integers(self, low: int, high: int, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device="cpu")

    def _delivered(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._device).to(self.dtype)

    def _listed(self, values: list[float]) -> torch.Tensor:
        return torch.tensor(values, dtype=self.dtype, device="cpu").to(self._device)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> torch.Tensor:
        return self._delivered(self._normal(shape, mean, std))

    def integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return self._delivered(self._integers(low, high, shape))

    def heavy_tailed(self, *shape: int) -> torch.Tensor:
        return self.normal(*shape) * self.normal(*shape, std=2.0).clamp(max=7).exp()

    def every_value(self) -> torch.Tensor:
        """``[64, 1024]``: all 65,536 values of a 16-bit dtype; in fp32, all leading halves."""
        patterns = torch.arange(-(2**15), 2**15, device=self._device)
        if self.dtype == torch.float32:
            patterns = patterns * 2**16 + self._integers(0, 2**16, (2**16,)).to(self._device)
        values = torch.empty(2**16, dtype=self.dtype, device=self._device)
        bits.as_integers(values).copy_(patterns)
        return values.view(64, 1024)

    def specials(self) -> torch.Tensor:
        """Sixteen values at the edges of the dtype: zeros, subnormals, infinities, NaN."""
        info = torch.finfo(self.dtype)
        edges = [0.0, info.tiny * info.eps, info.tiny, 1.0, 1.0 + info.eps, info.max, torch.inf]
        return self._listed([*edges, *(-edge for edge in edges), torch.nan, 0.3])

    def drawn(self, values: torch.Tensor, *shape: int) -> torch.Tensor:
        """Each element is one of the values."""
        return values.flatten()[self._integers(0, values.numel(), shape).to(values.device)]

    def among(self, values: list[float], *shape: int) -> torch.Tensor:
        return self.drawn(self._listed(values), *shape)

    def near_one(self, *shape: int) -> torch.Tensor:
        """Sums of their products almost cancel, which leaves the products' roundings to be seen."""
        spread = 2**-12 if self.dtype == torch.float32 else 2 * torch.finfo(self.dtype).eps
        return self.normal(*shape, mean=1.0, std=spread) * self.among([1, -1, 1, -1, 2], *shape)

    def refolded(self, values: torch.Tensor, width: int) -> torch.Tensor:
        """The values in rows of this width, the last row filled by starting over."""
        count = -(-values.numel() // width) * width
        return values.flatten().repeat(-(-count // values.numel()))[:count].view(-1, width)

    def swamped_rows(self, rows: int, width: int) -> torch.Tensor:
        """Each has one value so large that a square added to its own is lost."""
        values = self._normal((rows, width), 0.85, 0.05)
        places = self._integers(0, width, (rows, 1))
        return self._delivered(values.scatter_(1, places, self._normal((rows, 1), 4400.0, 100.0)))

    def edge_rows(self, rows: int, width: int) -> torch.Tensor:
        """Constant, with one special value, with a subnormal variance, or subnormal."""
        tiny, specials = torch.finfo(self.dtype).tiny, self.specials()
        spiked = self.normal(16, width)
        spiked[:, width // 3] = specials
        faint = (self.normal(8, width, std=std / 4) for std in (tiny**0.5, tiny))
        kinds = torch.cat([specials[:, None].expand(16, width), spiked, *faint])
        return kinds.repeat(-(-rows // len(kinds)), 1)


def cancelling(rows: torch.Tensor) -> torch.Tensor:
    """Each row's mean is then only what was rounded on the way, and shows in any dtype."""
    half = rows.shape[1] // 2
    rows[:, half : rows.shape[1] - half] = 0
    rows[:, rows.shape[1] - half :].copy_(rows[:, :half].flip(1)).neg_()
    return rows
