"""Grammars for constrained decoding: JSON schemas, regular expressions and GBNF."""
