"""Speculative decoding: the sources of draft tokens."""
