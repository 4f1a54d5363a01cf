"""The transformers worker: a process that runs a vision tower, or a model that ranks do not."""
