"""Chooses a primitive's spelling or order: the first that the gate has not rejected."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from portable_fusions.backends.registry import TABLE, Registry
from portable_fusions.compiler import primitives, reductions
from portable_fusions.compiler.nodes import Table, Use
from portable_fusions.compiler.primitives import Primitive
from portable_fusions.compiler.reductions import Order, Reduction, Rows, Sought
from portable_fusions.spec import HALF_DTYPES, Unsupported, dtype_name


@dataclass(frozen=True)
class Choices:
    """``rejection`` says why a :class:`Use`'s question was answered with no, or gives None.

    ``objection`` says why the op of this name must stay eager's, given a width to compile in.
    ``search`` finds eager's order on the device, or raises :class:`Unsupported`.
    """

    registry: Registry
    rejection: Callable[[Hashable], str | None] = lambda question: None
    objection: Callable[[str, int | None], str | None] = lambda name, width: None
    search: Callable[..., Order] | None = None

    def pointwise(
        self,
        name: str,
        step: int,
        row: Primitive,
        operands: tuple[str, ...],
        options: Mapping[str, Any],
        common: torch.dtype,
        dtype: torch.dtype,
    ) -> Use:
        formulas = list(dict.fromkeys(self._formulas(name, row, options, common)))
        is_doubtful = row.doubtful or len(formulas) > 1 or "lib." in row.formulas[0]
        has_table = len(operands) == 1 and common in HALF_DTYPES and dtype == common
        if is_doubtful and has_table and TABLE not in formulas:
            formulas.append(TABLE)
        eager = row.eager or getattr(torch.ops.aten, name)
        for formula in (each for each in formulas if has_table or each != TABLE):
            question: Hashable = None
            if formula == TABLE:
                question = Table(name, common, repr(options))
            elif is_doubtful:
                question = name, row, formula, operands, common, dtype
            if question is None or not self.rejection(question):
                given = name, step, row, formula, operands, options, common, dtype, eager
                return Use(*given, question, has_rival=True)  # if only eager itself
        raise Unsupported(f"no formula has eager's bits in {dtype_name(common)}")

    def _formulas(
        self, name: str, row: Primitive, options: Mapping[str, Any], common: torch.dtype
    ) -> Iterator[str]:
        for each in self.registry.spellings:
            if each.name == name and common in each.dtypes and primitives.fits(each.when, options):
                yield each.formula
        for formula in row.formulas:
            yield from (formula.replace("lib.", f"{each}.") for each in self.registry.libraries)

    def reduction(
        self,
        name: str,
        step: int,
        row: Reduction,
        operands: tuple[str, ...],
        options: Mapping[str, Any],
        dtypes: tuple[torch.dtype, torch.dtype],
        rows: Rows,
    ) -> Use:
        """``dtypes`` are the input's and the result's."""
        if not rows.is_strided and (reason := self.objection(name, rows.width)):
            raise Unsupported(reason)
        orders = reductions.candidates(row, self.registry, dtypes[0], rows)
        search = self.search if reductions.can_be_found(row, dtypes[0], rows) else None

        def use(order: Order, *, has_rival: bool, source: str = "known") -> Use:
            given = row.name, step, row, row.formula, operands, options, *dtypes
            question, eager = (name, source, *dtypes, order.kind), getattr(torch.ops.aten, name)
            return Use(*given, eager, question, has_rival, order, rows.number)

        for order in orders[:1] if search else orders:  # a search tries the others with no compile
            chosen = use(order, has_rival=bool(search) or order is not orders[-1])
            if not (reason := self.rejection(chosen.question)):
                return chosen
        if search:
            sought = Sought(name, reductions.BY_NAME[name][0], dtypes[0], rows.width)
            # It is asked anew, since a guess may be rejected quietly and a proven order may not.
            chosen = use(search(sought, rows.number, orders), has_rival=False, source="found")
            if not (reason := self.rejection(chosen.question)):
                return chosen
        raise Unsupported(reason or f"the registry has no order for {row.name}")
