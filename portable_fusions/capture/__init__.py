"""From Python code to the runs of torch calls that are compiled, and when that still holds."""
