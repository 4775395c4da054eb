"""Takes a generated kernel through the gate: each doubtful spelling alone, and then the whole."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch

from portable_fusions import backends
from portable_fusions.compiler.arranging import Access, Body, Store
from portable_fusions.compiler.grouping import Job, kernel_of
from portable_fusions.compiler.kernel import Kernel
from portable_fusions.compiler.nodes import Node, Nodes, Table, Use
from portable_fusions.device import Device
from portable_fusions.spec import Unsupported, dtype_name
from portable_fusions.verify import gate, probes

# By device and question. They are never freed, since a user's captured graph may read them.
_tables: dict[tuple[Any, ...], torch.Tensor] = {}
_MOST_TABLES = 16  # of one function, as for a power's exponents. Each takes 128 KiB


class Respell(Exception):
    """A spelling or an order has just been rejected, so the compiler would now choose another."""


def table(where: Device, question: Hashable) -> torch.Tensor:
    return _tables[gate.filed(where, question)]


def rejection(where: Device, question: Hashable) -> str | None:
    """Why the compiler must not choose this spelling or order."""
    if isinstance(question, Table) and gate.verdict(where, question) is None:
        made = [key for key in list(_tables) if key[0] is where and key[1].name == question.name]
        if len(made) >= _MOST_TABLES:
            return f"it has {_MOST_TABLES} tables already"
    return gate.rejection(where, question)


def start_compiling(where: Device, job: Job) -> None:
    """All that :func:`admit` will need, side by side."""
    gate.binary(where, job.launch).compile_ahead()
    for node in _doubtful(job):
        if gate.verdict(where, node.detail.question) is None and not node.detail.table:
            gate.binary(where, _alone(where, node).launch()).compile_ahead()


def admit(where: Device, job: Job) -> int:
    """The number of values compared. Raises as ``gate.admit`` does, or :class:`Respell`."""
    compared = 0
    for node in _doubtful(job):
        use, examine = node.detail, functools.partial(_check_alone, where, node)
        try:
            compared += gate.admit(
                where, use.question, _name(use), examine, has_rival=use.has_rival
            )
        except Unsupported:
            if gate.rejection(where, use.question):
                raise Respell from None
            raise
    questions = {_question(job, kernel): kernel for kernel in job.kernels}
    for question, kernel in questions.items():
        examine = functools.partial(_check, where, kernel, is_twin=len(job.kernels) > 1)
        compared += gate.admit(where, question, kernel.name, examine)
    return compared


def _question(job: Job, kernel: Kernel) -> Hashable:
    """One binary, and whatever steers eager's order."""
    return job.launch.binary, *(use.question for use in kernel.uses if use.question)


def _name(use: Use) -> str:
    return f"{use.name} in {dtype_name(use.common)}"


def _doubtful(job: Job) -> list[Node]:
    """In a chain, no probe could bring these every value, or a maximum its rows of zeros."""
    nodes = (node for kernel in job.kernels for node in kernel.body.nodes)
    return [
        node
        for node in nodes
        if (node.kind == "apply" and node.detail.question)
        or (node.kind == "reduce" and node.detail.row.method == "maximum")
    ]


def _alone(where: Device, node: Node) -> Kernel:
    use, nodes = node.detail, Nodes()
    is_tiled = bool(use.order and use.order.is_strided)
    width = use.order.width if use.order else 8
    row = Access(0, (0, 0, 1), ((width, 8),)) if is_tiled else Access(0, (0, 0), ((width, 1),))
    loads = (nodes("load", each.dtype, (), None, i, row) for i, each in enumerate(node.inputs))
    result = row._replace(columns=()) if use.order else row
    store = Store(len(node.inputs), result, nodes.of_use(use, *loads), use.name)
    body = Body((1, 1, 8) if is_tiled else (1, 1), [store], bool(use.order), is_tiled=is_tiled)
    return kernel_of(body, backends.for_device(where).tuning, lambda *place: 16)


def _check_alone(where: Device, node: Node) -> int:
    use = node.detail
    if not use.table:
        return probes.check(_alone(where, node), where, {}, alone=True)
    # A table is eager's own work. But eager must give a value the same result wherever it stands.
    values = torch.arange(2**16, dtype=torch.int32, device=where.handle).to(torch.int16)
    with torch.autocast(where.handle.type, enabled=False):
        results, stepped = (
            use.eager(**{use.operands[0]: each.view(use.common)}, **use.options)
            for each in (values, values.repeat_interleave(2)[::2])
        )
    compared = gate.compare([(results, stepped)], "entries")
    _tables.setdefault(gate.filed(where, use.table), results)
    return compared


def _check(where: Device, kernel: Kernel, *, is_twin: bool) -> int:
    tables = {use.table: table(where, use.table) for use in kernel.uses if use.table}
    try:
        return probes.check(kernel, where, tables, is_twin=is_twin)
    except probes.WrongOrder as fault:
        use = fault.use
        gate.reject(where, use.question, _name(use), str(fault), has_rival=use.has_rival)
        raise Respell from None
