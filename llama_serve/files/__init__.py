"""Finding a model's files, and reading the parts of them that need no torch."""
