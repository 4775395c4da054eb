"""Triton kernels, shared by all vendors. Every module here but the launcher imports Triton."""
