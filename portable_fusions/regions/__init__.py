"""The parts of a model that are fused, and what stands in for their ``forward``."""
