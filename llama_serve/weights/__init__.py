"""Readers that present each file format as the same named, lazily sliced tensors."""
