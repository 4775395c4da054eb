"""Probes, bit comparison and verdicts."""
