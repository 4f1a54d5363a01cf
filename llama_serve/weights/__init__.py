"""Readers that show every layout of a checkpoint as the same named, sliceable tensors.

They use Hugging Face's names for tensors and config values, and know no model family.
"""
