"""The GPUs that every kernel is compiled for. The quick cells take each vendor's first."""

TARGETS = {
    "cuda": ("sm90", "sm80", "sm89", "sm100", "sm103", "sm120"),
    "rocm": ("gfx942", "gfx90a", "gfx950", "gfx1100", "gfx1201"),
    "xpu": ("bmg", "pvc"),
}
COMPILERS = {"cuda": "nvidia", "rocm": "amd", "xpu": "intel"}  # as Triton names its packages
