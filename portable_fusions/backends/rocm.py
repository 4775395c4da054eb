"""AMD. Compiled and interpreted only: it has not run on hardware."""

from portable_fusions.backends import portable
from portable_fusions.kernels.common import Tuning
from portable_fusions.spec import Backend

# Four waves are 256 threads at most. A plain cast to fp16 would lose the sign of a zero product.
POINTWISE = Tuning(block=256, warps=4, round_by_bits=True)

BACKEND = Backend(target="hip", ladders=portable.ladders(POINTWISE))
