"""Intel Extension for PyTorch. It is never imported here: a mismatched one ends the process."""

from __future__ import annotations

import importlib.metadata
import sys
from typing import Any

from portable_fusions import compat

MODULE = "intel_extension_for_pytorch"


def is_imported() -> bool:
    """If so, it has replaced some of eager's kernels, and earlier verdicts no longer hold."""
    return MODULE in sys.modules


def describe() -> dict[str, Any] | None:
    """What its metadata says, or None if it is not installed."""
    try:
        version = importlib.metadata.version(MODULE)
    except importlib.metadata.PackageNotFoundError:
        return None
    needed = compat.release(version or "")
    fits = needed == compat.RELEASE
    advice = "PyTorch's own XPU support no longer needs it, and Intel has archived it."
    if not fits:
        torch = "torch " + ".".join(map(str, needed)) if needed else "another torch"
        advice = f"It needs {torch}, so importing it may end the process: uninstall it. {advice}"
    return {"version": version, "fits_torch": fits, "imported": is_imported(), "advice": advice}
