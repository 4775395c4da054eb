"""Patching models, per instance and reversibly."""
