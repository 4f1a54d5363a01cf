"""Tokenizers from each kind of file, incremental detokenizing, and stop strings."""
