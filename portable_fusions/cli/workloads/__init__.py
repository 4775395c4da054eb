"""The models and inputs that the commands run, and how they are timed."""
