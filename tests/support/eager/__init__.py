"""Each vendor's eager kernels in plain NumPy, written from its source and apart from our kernels.

Methods take fp32 ``[rows, width]``, with a width that is a multiple of 4. ``mean_and_variance`` is
LayerNorm's, ``group_moments`` GroupNorm's (at any width), and ``mean_of_squares`` is
``F.rms_norm``'s. ``reduce`` is behind ``sum``, ``mean``,
``amax`` and the vector norm; its ``vector`` is 0 for a stepped row. ``reduce_across`` takes its
place where neighbours in memory belong to different rows. ``ops`` puts them all
in the place of the CPU's own kernels.
"""
