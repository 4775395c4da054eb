"""Fused PyTorch ops with exactly eager's bits, for NVIDIA, AMD and Intel GPUs.

The names below are the whole public interface; the submodules are internal.
"""

from portable_fusions.models.patching import patch, unpatch
from portable_fusions.modes import mode
from portable_fusions.ops import explain
from portable_fusions.ops.layer_norm import layer_norm_modulate
from portable_fusions.ops.linear import linear_swiglu
from portable_fusions.ops.residual import gated_residual
from portable_fusions.ops.rms_norm import rms_norm_rope
from portable_fusions.ops.swiglu import packed_swiglu, swiglu
from portable_fusions.reporting import report
from portable_fusions.spec import Decision, FallbackError

__version__ = "0.1.0"

__all__ = [
    "Decision",
    "FallbackError",
    "explain",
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
