"""Intel. Interpreted only: it has not been compiled for Intel or run on hardware."""

from portable_fusions.backends import portable
from portable_fusions.kernels.common import Tuning
from portable_fusions.spec import Backend

# Intel's compiler would delete a plain cast to bf16 and back.
POINTWISE = Tuning(block=128, warps=4, round_by_bits=True)

BACKEND = Backend(target="xpu", ladders=portable.ladders(POINTWISE))
