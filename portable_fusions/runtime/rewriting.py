"""Respells a program before it is grouped, as far as the gate admits."""

from __future__ import annotations

from portable_fusions import backends
from portable_fusions.compat import aten
from portable_fusions.compiler import convolutions, group_norms, recasting
from portable_fusions.compiler.choosing import Choices
from portable_fusions.compiler.convolutions import Form
from portable_fusions.compiler.group_norms import GroupNorm
from portable_fusions.compiler.program import Program, Ref
from portable_fusions.device import Device
from portable_fusions.spec import Unsupported
from portable_fusions.verify import convolutions as checked_convolutions
from portable_fusions.verify import gate
from portable_fusions.verify import group_norms as checked_norms
from portable_fusions.verify.gate import Deferred


class Rewriter:
    """One that only ``guesses`` takes the registry's first order, and checks nothing.

    A convolution is checked only on a ``repeat``. Until then, ``awaited`` is the buffer with its
    weight. ``deferred`` has the checks that could not be made now.
    """

    def __init__(self, where: Device, *, guesses: bool = False, is_repeat: bool = False) -> None:
        self._where, self._guesses, self._is_repeat = where, guesses, is_repeat
        self.compared, self.deferred = 0, list[Unsupported]()
        self.awaited: int | None = None
        self.is_settled = True

    def rewritten(self, program: Program, choices: Choices) -> Program:
        program = group_norms.spelled_out(recasting.recast(program), choices, self._admit)
        return convolutions.reformed(program, self._accepts)

    def _admit(self, call: GroupNorm) -> GroupNorm:
        if self._guesses and (known := backends.for_device(self._where).group_norms):
            return call._replace(order=known[0])
        try:
            norm, compared = checked_norms.admitted(self._where, call)
        except Deferred as refusal:
            self.deferred.append(Deferred(str(refusal)))
            raise
        self.compared += compared
        return norm

    def _accepts(self, form: Form, weight: Ref) -> bool:
        if aten.times_convolutions():  # so each thread may get another kernel
            return False
        if not self._is_repeat and not gate.verdict(
            self._where, checked_convolutions.question(form)
        ):
            self.awaited, self.is_settled = weight.buffer, False
            return False
        try:
            self.compared += checked_convolutions.admit(self._where, form)
        except Unsupported as refusal:
            self.is_settled &= not isinstance(refusal, Deferred)
            return False
        return True
