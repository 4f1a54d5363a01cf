"""Tool calls and reasoning: their syntaxes, a streaming parser and grammars for them."""
