"""Quantized weights: their one in-memory form, and the file formats that decode to it."""
