"""Accounting for the KV cache. Plain Python: the tensors belong to the back ends."""
