"""Makes the zoo's models and their inputs."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from portable_fusions.cli.workloads import race

Built = tuple[Any, Callable[[], torch.Tensor]]  # a model, and a call of it


class Builder:
    """A ``tiny`` one makes the same code at a size for a CPU.

    Given an ``original``, its model is a twin of that, with the very same weights.
    """

    def __init__(
        self,
        device: str,
        dtype: torch.dtype = torch.bfloat16,
        *,
        tiny: bool = False,
        original: Any = None,
    ) -> None:
        self._original = original
        self.device, self.dtype, self._is_tiny = torch.device(device), dtype, tiny
        self._generator = torch.Generator().manual_seed(1)
        self.depth: int | None = None  # of a language model, in place of the usual

    def size(self, real: Any, tiny: Any) -> Any:
        return tiny if self._is_tiny else real

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, dtype or self.dtype)

    def ids(self, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(3, high, shape, generator=self._generator).to(self.device)

    def full(self, value: float, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.full(shape, value, dtype=dtype or self.dtype, device=self.device)

    def padded(self, batch: int, length: int) -> torch.Tensor:
        """An attention mask that is padded on the right."""
        lengths = torch.linspace(length, max(2, length // 2), batch).long()
        return (torch.arange(length) < lengths[:, None]).long().to(self.device)

    def diffusers(self, name: str, **config: Any) -> Any:
        if self._original is not None:
            return race.twin(self._original)
        kind = getattr(importlib.import_module("diffusers"), name)
        with self._seeded():
            model = kind(**config)
        return self._finished(model, getattr(model, "_keep_in_fp32_modules", None))

    def transformers(self, name: str, config_name: str, **config: Any) -> Any:
        if self._original is not None:
            return race.twin(self._original)
        package = importlib.import_module("transformers")
        kind, options = getattr(package, name), getattr(package, config_name)(**config)
        with self._seeded():
            model = kind._from_config(options, dtype=self.dtype)
        return self._finished(model, getattr(model, "_keep_in_fp32_modules_strict", None))

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.manual_seed(0)
        torch.set_default_dtype(self.dtype)
        try:
            with self.device:
                yield
        finally:
            torch.set_default_dtype(before)

    @torch.no_grad()
    def _finished(self, model: Any, in_fp32: Any) -> Any:
        """With dtypes as ``from_pretrained`` would leave them."""
        for name, weight in model.to(self.device).named_parameters():
            is_wide = set(in_fp32 or ()) & set(name.split("."))
            weight.data = weight.data.to(torch.float32 if is_wide else self.dtype)
            if weight.is_meta or not weight.numel():
                continue
            low, high = weight.aminmax()
            if not (low.isfinite() and high.isfinite()) or max(-low, high) > 1e4:  # never filled
                weight.normal_(0, 0.02)
            elif low == high:  # ones or zeros would hide a wrong rounding
                weight.add_(torch.randn_like(weight), alpha=0.1 if low else 0.02)
        return model.eval().requires_grad_(False)


Make = Callable[[Builder], Built]
ZOO: dict[str, Make] = {}


def entry(name: str) -> Callable[[Make], Make]:
    return lambda make: ZOO.setdefault(name, make)
