"""Tables and progress. Every string is shown as it is, never read as markup."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

Item = TypeVar("Item")


def console(*, stderr: bool = False) -> Console:
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = 200  # a log has no edge to wrap at
    return result


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    result = Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD)
    for row in rows:
        result.add_row(*map(str, row))
    return result


def progress(items: Sequence[Item], label: str) -> Iterator[Item]:
    """Yield the items, with a bar on a terminal or one line in a log. Both go to stderr."""
    stderr = console(stderr=True)
    if not stderr.is_terminal:
        stderr.print(f"{label} ...")
        yield from items
        return
    columns = (TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn())
    with Progress(*columns, TimeElapsedColumn(), console=stderr, transient=True) as bar:
        yield from bar.track(items)


def versions_line(document: dict[str, Any]) -> str:
    return ", ".join(f"{name} {found}" for name, found in document["versions"].items() if found)


def device_line(device: dict[str, Any]) -> str:
    details: tuple[str | None, ...] = (device["name"], device["architecture"])
    if device["registry"] not in (None, device["vendor"]):
        details += (f"with the {device['registry']} registry",)
    return f"{device['device']} ({', '.join(filter(None, details))})"
