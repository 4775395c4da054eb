"""Triton written by hand: the helpers that generated kernels call, and a few whole kernels."""
