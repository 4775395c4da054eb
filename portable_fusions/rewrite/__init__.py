"""Replaces chains of eager ops in a Dynamo graph with this library's ops. It knows no model."""

from portable_fusions.rewrite.rewriter import Outcome, rewrite

__all__ = ["Outcome", "rewrite"]
