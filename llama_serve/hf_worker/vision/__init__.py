"""A decoder's vision tower, which turns image files into rows of embeddings for the ranks."""
