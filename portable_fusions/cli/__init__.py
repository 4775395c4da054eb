"""The command line. Each command makes one JSON document, and its tables are drawn from that."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from typing import NoReturn

from portable_fusions import __version__, backends
from portable_fusions.cli import bench, compare, info, verify
from portable_fusions.cli.common import UsageError, versions
from portable_fusions.cli.display import console
from portable_fusions.runtime import modes

SCHEMA_VERSION = 1
COMMANDS = {"info": info, "verify": verify, "compare": compare, "bench": bench}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="portable-fusions", description="Fused PyTorch ops with exactly eager's bits."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print one JSON document")
        command.add_argument("--device", help=f"such as cuda:1 or cpu ({module.DEFAULT_DEVICE})")
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 1 for a failed check, or 2 for bad usage."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        arguments = _parser().parse_args(argv)
        if arguments.command is None:
            raise UsageError(f"name a command: {', '.join(COMMANDS)}")
        try:
            modes.current()
            backends.forced()
        except ValueError as error:
            raise UsageError(str(error)) from None
        command = COMMANDS[arguments.command]
        with contextlib.redirect_stdout(sys.stderr):  # what a compiler prints is no result
            result = command.run(arguments)
    except UsageError as error:
        message = " ".join(str(error).split())
        print("portable-fusions:", message, file=sys.stderr)
        if "--json" in argv:
            named = argv[0] if argv[0] in COMMANDS else None
            head = {"schema_version": SCHEMA_VERSION, "command": named, "versions": versions()}
            print(json.dumps(head | {"status": "error", "error": message}, indent=2))
        return 2
    document = {
        "schema_version": SCHEMA_VERSION,
        "command": arguments.command,
        "versions": versions(),
        **result,
    }
    if arguments.json:
        print(json.dumps(document, indent=2))
    else:
        command.show(document, console())
    return 1 if document.get("status") == "failed" else 0
