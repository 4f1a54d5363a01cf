"""Tensor and pipeline parallelism: sharding, process groups, and noticing a failed rank."""
