"""Plans, launching, modes and counts."""
