"""From a program of ATen ops to Triton source. It touches no device and keeps no state.

In order: ``lowering`` reads each step as writes to memory, ``inlining`` follows those back to
expressions, ``arranging`` gathers the expressions into bodies, and ``writing`` spells a body out.
``grouping`` decides which steps go through them together.
"""
