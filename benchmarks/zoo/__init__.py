"""Popular architectures with seeded random weights: ``model, run = ZOO[name](Builder(device))``.

They have a checkpoint's widths and a usual input. Unless noted, they are cut to about four blocks.
"""

from benchmarks.zoo import denoisers, encoders, language, vaes
from benchmarks.zoo.building import ZOO, Builder

__all__ = ["CENSUS", "ZOO", "Builder", "denoisers", "encoders", "language", "vaes"]

# The other two are only timed with graphs.
CENSUS = [name for name in ZOO if name not in ("bert-sentence", "flux2-klein-4b-512")]
