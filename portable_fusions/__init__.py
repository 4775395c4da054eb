"""Fused PyTorch ops with exactly eager's bits, for NVIDIA, AMD and Intel GPUs.

The names below are the whole public interface; the submodules are internal.
"""

from portable_fusions.capture.fusing import fuse
from portable_fusions.comparing import compare
from portable_fusions.ops import (
    explain,
    gated_residual,
    layer_norm_modulate,
    linear_swiglu,
    packed_swiglu,
    rms_norm_rope,
    swiglu,
)
from portable_fusions.patching import patch, unpatch
from portable_fusions.regions.reporting import report
from portable_fusions.runtime.modes import mode
from portable_fusions.spec import Decision, FallbackError

__version__ = "0.1.0"

__all__ = [
    "Decision",
    "FallbackError",
    "compare",
    "explain",
    "fuse",
    "gated_residual",
    "layer_norm_modulate",
    "linear_swiglu",
    "mode",
    "packed_swiglu",
    "patch",
    "report",
    "rms_norm_rope",
    "swiglu",
    "unpatch",
]
