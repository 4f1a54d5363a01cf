"""A process beside the ranks, in which transformers runs one model that our decoder cannot."""
