"""The transformers worker: a process that runs one model, unsplit, that the ranks do not serve."""
