"""One module for each model family, and the registry that finds them. See docs/extending.md."""
