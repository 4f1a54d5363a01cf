"""Scheduling, sampling, and the loops that rank 0 and the workers run."""
